// A matrix product as a user would write it: C++, with a CPU kernel alone.
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"

using namespace tensorflow;

REGISTER_OP("Blend")
    .Input("left: float")
    .Input("right: float")
    .Output("product: float")
    .SetShapeFn([](shape_inference::InferenceContext* c) {
      c->set_output(0, c->Matrix(c->Dim(c->input(0), 0), c->Dim(c->input(1), 1)));
      return absl::OkStatus();
    });

class Blend : public OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* context) override {
    auto left = context->input(0).matrix<float>();
    auto right = context->input(1).matrix<float>();
    Tensor* output = nullptr;
    OP_REQUIRES_OK(context,
                   context->allocate_output(0, {left.dimension(0), right.dimension(1)}, &output));
    auto product = output->matrix<float>();
    for (int row = 0; row < left.dimension(0); ++row) {
      for (int column = 0; column < right.dimension(1); ++column) {
        float sum = 0;
        for (int k = 0; k < left.dimension(1); ++k) sum += left(row, k) * right(k, column);
        product(row, column) = sum;
      }
    }
  }
};

REGISTER_KERNEL_BUILDER(Name("Blend").Device(DEVICE_CPU), Blend);
