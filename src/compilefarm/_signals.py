"""Keeps what a signal handler raises, such as an alarm's `TimeoutError`, from being taken for a failure of ours."""

import _thread
import functools
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from ._unmocked import time

_P = ParamSpec("_P")
_T = TypeVar("_T")
_NUMBERS = sorted(map(int, signal.valid_signals()))
_handler_of = vars(signal)["_signal"].getsignal  # The public one looks each answer up in an enum, which is slow.
_TO_LEAVE_A_HOOK = 0.05  # Seconds.
_is_carrying = False


class _Carrier(BaseException):
    """Takes an exception past every `except` of ours."""


def _carrying(handler: Callable[..., Any], *arguments: Any) -> None:
    try:
        handler(*arguments)
    except Exception as error:
        if not _is_carrying:
            raise
        raise _Carrier(error) from None


def _interrupt_again(usual_hook: Callable[[Any], Any], lost: Any) -> None:
    """JAX has a callback run after each garbage collection, and Python drops a Ctrl-C that lands in it."""

    def interrupt() -> None:
        time.sleep(_TO_LEAVE_A_HOOK)
        _thread.interrupt_main()

    if lost.exc_type is KeyboardInterrupt:
        _thread.start_new_thread(interrupt, ())  # `threading` takes locks, which the interrupted code may hold.
    else:
        usual_hook(lost)


def letting_signals_through(work: Callable[_P, _T]) -> Callable[_P, _T]:
    """For each way into our code from the program's."""

    @functools.wraps(work)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        global _is_carrying
        __tracebackhide__ = True  # For pytest.
        if _is_carrying or threading.current_thread() is not threading.main_thread():
            return work(*args, **kwargs)
        wrappers = {
            number: functools.partial(_carrying, handler)
            for number, handler in zip(_NUMBERS, map(_handler_of, _NUMBERS), strict=True)
            if callable(handler) and handler is not signal.default_int_handler
        }
        hook = functools.partial(_interrupt_again, sys.unraisablehook)
        try:
            try:
                _is_carrying, sys.unraisablehook = True, hook
                for number, wrapper in wrappers.items():
                    signal.signal(number, wrapper)
                return work(*args, **kwargs)
            finally:
                _is_carrying = False
                if sys.unraisablehook is hook:
                    sys.unraisablehook = hook.args[0]
                for number, wrapper in wrappers.items():
                    if _handler_of(number) is wrapper:  # The handler may have set another.
                        signal.signal(number, wrapper.args[0])
        except _Carrier as carrier:
            error: Exception = carrier.args[0]
        raise error

    return guarded
