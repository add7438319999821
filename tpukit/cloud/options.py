"""Checks of the options that `TPU`, `Hosts`, `Job` and `launch` share."""

import math
import numbers
import re
from collections.abc import Iterable
from typing import Any

from tpukit.errors import Error, check_count


def check_amount(name: str, value: Any, *, zero: bool = False) -> None:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if value is not None and not (is_number and 0 <= value < math.inf and (value or zero)):
        raise Error(f"{name}={value!r} must be a number, {'0 or more' if zero else 'above 0'}.")


def check_zones(zone: Any) -> tuple[str, ...]:
    zones = tuple(zone) if isinstance(zone, list | tuple) else (zone,)
    for each in zones or (zone,):
        if not isinstance(each, str) or not re.fullmatch(r"[a-z]+-[a-z]+\d+-[a-z0-9]+", each):
            raise Error(f'{each!r} is not a zone. Name one such as "us-central1-a", or a list.')
    return tuple(dict.fromkeys(zones))


def check_project(project: Any) -> None:
    if project is not None and not re.fullmatch(r"[a-z0-9][a-z0-9.:-]*", str(project)):
        raise Error(f"project={project!r} is not a project's id. See: gcloud projects list")


def check_host(host: Any, count: int) -> int:
    if check_count("host", host, minimum=0) >= count:
        raise Error(f"There is no host {host}. They are numbered from 0 to {count - 1}.")
    return int(host)


def is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def check_ssh_options(options: Any) -> list[str]:
    if not is_list(options):
        raise Error(f'ssh_options={options!r} must be a list of arguments, as in ["-p", "2222"].')
    return [str(option) for option in options]
