"""Hold signals back while a step writes, so that Ctrl-C leaves the step whole or absent."""

import _signal  # `signal` wraps these functions in enum conversions that cost more than a small step
import ctypes
import itertools
import os
from collections.abc import Callable
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

_SIGNALS = sorted(_signal.valid_signals())
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else None
_Action = ctypes.c_char * 256  # room for any system's `struct sigaction`


class signals_held:
    """In this block no Python signal handler runs. Signals that arrive are handled when it ends.

    Compile kernels before the block, so that Ctrl-C can still stop a long compilation.
    """

    def __enter__(self) -> None:
        self._replaced: list[tuple[int, Handler, object]] = []
        self._arrived: dict[int, FrameType | None] = {}
        has_handler = map(callable, map(_signal.getsignal, _SIGNALS))
        try:
            for number in itertools.compress(_SIGNALS, has_handler):
                # A library such as Polars puts a C handler in front of Python's, which `signal` removes.
                action = _Action()
                if _sigaction:
                    _sigaction(number, None, action)
                self._replaced.append((number, _signal.getsignal(number), action))
                _signal.signal(number, self._arrived.__setitem__)
        except BaseException as error:
            if isinstance(error, ValueError) and "main thread" in str(error):
                self._replaced.clear()  # Only the main thread runs handlers, so there is nothing to hold.
                return
            self.__exit__()  # A handler that was not yet replaced has raised.
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            while self._replaced:
                number, handler, action = self._replaced[-1]
                _signal.signal(number, handler)
                if _sigaction:
                    _sigaction(number, action, None)
                self._replaced.pop()
            while self._arrived:
                number = next(iter(self._arrived))
                frame = self._arrived.pop(number)
                if callable(handler := _signal.getsignal(number)):
                    handler(number, frame)
        finally:
            # A handler may raise at any point above, and the rest must still be done.
            if self._replaced or self._arrived:
                self.__exit__()
