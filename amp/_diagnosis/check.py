"""`amp.check`: does this function survive half precision on these inputs, and if not, where does it break?"""

from typing import Any, Unpack

from .._run import warn
from ..graph._device import default_device
from .examine import CheckOptions, examine, read_options, require_policy
from .findings import CheckReport, report_of
from .programs import Programs
from .subject import fingerprint, subject_of, unwrap, with_parameters

# The last check's programs, so that checking every thousandth training step compiles once.
_LAST: list[tuple[Any, Programs]] = []


def check(fn: Any, /, *args: Any, **options: Unpack[CheckOptions]) -> CheckReport:
    """Run `fn(*args)` in fp32 and in mixed precision, forward and backward, and compare every node.

    Args:
        fn: A function, an `amp.autocast` function, an `amp.model` or its `apply`.
        args: Real arrays, as the function gets them in training.
        options: Those of `amp.autocast`, over `fn`'s own, and:
            tolerance: The largest relative L2 error. By default, what rounding explains at this depth.
            headroom: Warn of half values that are less than this factor from overflow. 4 by default.
            loss_scale: The scale at which to judge float16 gradients. By default a usable one is chosen.
            seed: Of the cotangent of a non-scalar output, and of a model's key and fresh parameters.
            params, state: A model's; initialised if left out.

    Returns:
        A report to print. Its `ok` is the verdict.
    """
    callee = unwrap(fn, "check")
    policy, settings = read_options(callee, options)
    callee = with_parameters(callee, args, options.get("params"), options.get("state"), settings.seed)
    subject = subject_of(callee, args, settings.seed)
    require_policy(subject, callee, options)

    key = (policy, dict(policy.reasons), settings.device, default_device(), fingerprint(subject))
    programs = next((programs for known, programs in _LAST[:] if known == key), None)
    if programs is None:
        _LAST.clear()
        programs = Programs(subject, policy, settings.device, every_node=True)
        _LAST[:] = [(key, programs)]
    for message in programs.trial(policy).rewrite.warnings_if_run:
        warn(message)
    return report_of(
        examine(programs, policy, subject.arguments, settings), subject.arguments, settings.headroom
    )
