"""The parts of XLA's trace and program formats that tpukit reads, through protobuf alone.

`jax.profiler.ProfileData` hides an op's FLOPs and source, and the programs stored in a trace.
The numbers are those of xplane.proto, hlo.proto and xla_data.proto; other fields are skipped.
"""

from functools import cache
from typing import Any

from tpukit.data.protobuf import message_classes

SCHEMA = {
    "XSpace": "planes:XPlane*:1 errors:string*:2 warnings:string*:3",
    "XPlane": "name:string:2 lines:XLine*:3 event_metadata:EventEntry*:4 "
    "stat_metadata:StatEntry*:5 stats:XStat*:6",
    "EventEntry": "key:int64:1 value:XEventMetadata:2",
    "StatEntry": "key:int64:1 value:XStatMetadata:2",
    "XLine": "name:string:2 timestamp_ns:int64:3 events:XEvent*:4",
    "XEvent": "metadata_id:int64:1 offset_ps:int64:2 duration_ps:int64:3 stats:XStat*:4",
    "XStat": "metadata_id:int64:1 double_value:double:2 uint64_value:uint64:3 "
    "int64_value:int64:4 str_value:string:5 bytes_value:bytes:6 ref_value:uint64:7",
    "XEventMetadata": "name:string:2 display_name:string:4 stats:XStat*:5",
    "XStatMetadata": "name:string:2",
    "HloProto": "hlo_module:HloModuleProto:1 buffer_assignment:BufferAssignmentProto:3",
    "HloModuleProto": "computations:HloComputationProto*:3 entry_computation_id:int64:6 "
    "stack_frame_index:StackFrameIndexProto:17",
    "HloComputationProto": "instructions:HloInstructionProto*:2 id:int64:5",
    "HloInstructionProto": "name:string:1 opcode:string:2 shape:ShapeProto:3 "
    "metadata:OpMetadata:7 window:Window:15 "
    "convolution_dimension_numbers:ConvolutionDimensionNumbers:16 custom_call_target:string:28 "
    "dot_dimension_numbers:DotDimensionNumbers:30 id:int64:35 operand_ids:int64*:36 "
    "called_computation_ids:int64*:38",
    "ShapeProto": "element_type:int32:2 dimensions:int64*:3 tuple_shapes:ShapeProto*:4",
    "OpMetadata": "op_name:string:2 source_file:string:3 source_line:int32:4 "
    "stack_frame_id:int32:15 source_end_line:int32:17 source_end_column:int32:19",
    "Window": "dimensions:WindowDimension*:1",
    "WindowDimension": "size:int64:1 stride:int64:2 padding_low:int64:3 "
    "window_dilation:int64:5 base_dilation:int64:6",
    "ConvolutionDimensionNumbers": "kernel_input_feature_dimension:int64:3 "
    "input_spatial_dimensions:int64*:11 output_spatial_dimensions:int64*:12",
    "DotDimensionNumbers": "lhs_contracting_dimensions:int64*:1",
    "StackFrameIndexProto": "file_names:string*:1 function_names:string*:2 "
    "file_locations:FileLocation*:3 stack_frames:StackFrame*:4",
    "FileLocation": "file_name_id:int32:1 function_name_id:int32:2 line:int32:3 "
    "end_line:int32:5 end_column:int32:6",
    "StackFrame": "file_location_id:int32:1 parent_frame_id:int32:2",
    "BufferAssignmentProto": "buffer_allocations:BufferAllocationProto*:3",
    "BufferAllocationProto": "size:int64:2 is_thread_local:bool:3 "
    "is_entry_computation_parameter:bool:5 maybe_live_out:bool:7 color:int64:8",
}


def message(name: str) -> Any:
    """The class of one of the messages above."""
    return _classes()[name]


@cache
def _classes() -> dict[str, Any]:
    return message_classes(SCHEMA)
