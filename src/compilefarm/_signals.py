"""Keeps what a signal handler raises, such as an alarm's `TimeoutError`, from being taken for a failure of ours."""

import functools
import signal
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")
_NUMBERS = sorted(map(int, signal.valid_signals()))
_handler_of = vars(signal)["_signal"].getsignal  # The public one looks each answer up in an enum, which is slow.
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
        try:
            try:
                _is_carrying = True
                for number, wrapper in wrappers.items():
                    signal.signal(number, wrapper)
                return work(*args, **kwargs)
            finally:
                _is_carrying = False
                for number, wrapper in wrappers.items():
                    if _handler_of(number) is wrapper:  # The handler may have set another.
                        signal.signal(number, wrapper.args[0])
        except _Carrier as carrier:
            error: Exception = carrier.args[0]
        raise error

    return guarded
