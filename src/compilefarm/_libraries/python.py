"""Python and its standard library."""

import _locale
import sys
from types import FunctionType, MappingProxyType, MethodType
from typing import Any

from .._reasons import Code, Fallback
from .rules import Rules, State

_SMALLEST = 5e-324

# Every job runs these. Like JAX, they are compared with a worker's only by their code and their constants.
CORE = "abc collections contextlib copy copyreg dataclasses enum functools itertools math operator re types typing"
# What these hold belongs to one process. What tracing reads through them is recorded as it happens.
MACHINERY = """
    _thread asyncio atexit builtins compilefarm concurrent faulthandler gc importlib inspect io linecache logging
    multiprocessing os pickle posix posixpath site subprocess sys tempfile threading tokenize traceback warnings
    _py_warnings weakref _weakrefset zipimport
"""
# These ask for the time, the thread or the stack only to keep their own books, so their calls are not watched.
SELF_CONTAINED = """
    _collections_abc _py_warnings _weakrefset annotationlib concurrent importlib _frozen_importlib
    _frozen_importlib_external inspect linecache logging queue reprlib threading tokenize typing_extensions
    warnings weakref
"""
# The exceptions: functions of those modules that hand such an answer to their caller, or act after the trace.
REVEALING = """
    inspect:currentframe inspect:stack threading:active_count threading:current_thread threading:enumerate
    threading:main_thread weakref:finalize.__init__ importlib:reload
"""
# These packages are mostly settings that a worker is not given, so each of their functions counts as revealing too.
ALL_REVEALING = "logging multiprocessing tempfile"
# The exceptions, by name. What they read has a guard, and a record that is logged is seen as it is handled.
RECORDED = "cpu_count critical debug error exception getChild getEffectiveLevel getLogger info isEnabledFor log warning"
# The exceptions among the native callables of the pure modules below.
IMPURE = """
    builtins.breakpoint builtins.input builtins.set.pop
    builtins.type.__subclasses__ datetime.date.fromtimestamp datetime.date.today
    datetime.datetime.astimezone datetime.datetime.fromtimestamp datetime.datetime.now datetime.datetime.timestamp
    datetime.datetime.today datetime.datetime.utcnow _io.TextIOWrapper.isatty _thread.get_ident _thread.get_native_id
    _thread.RLock._is_owned _thread.RLock.locked _thread.lock.locked
    _csv.field_size_limit _csv.reader _csv.register_dialect _codecs.register _codecs.register_error decimal.setcontext
    functools._lru_cache_wrapper.cache_clear functools._lru_cache_wrapper.cache_info
"""


class _Settings:
    """Those that the standard library keeps where no guard looks. Each is empty while it is as Python starts."""

    _DECIMAL: Any = MappingProxyType(
        {"prec": 28, "rounding": "ROUND_HALF_EVEN", "Emin": -999999, "Emax": 999999, "clamp": 0}
    )
    _TRAPS = ("DivisionByZero", "InvalidOperation", "Overflow")
    _hidden_modules: Any = ()

    @property
    def decimal_context(self) -> dict[str, Any]:
        if "decimal" not in sys.modules:
            return {}
        context = sys.modules["decimal"].getcontext()
        found = {
            name: getattr(context, name) for name in self._DECIMAL if getattr(context, name) != self._DECIMAL[name]
        }
        traps = tuple(sorted(signal.__name__ for signal, is_on in context.traps.items() if is_on))
        flags = tuple(sorted(signal.__name__ for signal, is_on in context.flags.items() if is_on))
        return found | ({} if traps == self._TRAPS else {"traps": traps}) | ({"flags": flags} if flags else {})

    @decimal_context.setter
    def decimal_context(self, changed: dict[str, Any]) -> None:
        import decimal

        names = {"traps": changed.get("traps", self._TRAPS), "flags": changed.get("flags", ())}
        signals = {part: [getattr(decimal, name) for name in names[part]] for part in names}
        decimal.setcontext(decimal.Context(**(self._DECIMAL | changed | signals)))

    @property
    def digits(self) -> tuple[int, ...]:
        """The limit on those of an integer that is turned into text."""
        found = sys.get_int_max_str_digits()
        return () if found == sys.int_info.default_max_str_digits else (found,)

    @digits.setter
    def digits(self, changed: tuple[int, ...]) -> None:
        sys.set_int_max_str_digits(changed[0] if changed else sys.int_info.default_max_str_digits)

    @property
    def locale(self) -> str:
        return "" if (found := _locale.setlocale(_locale.LC_NUMERIC)) == "C" else found

    @locale.setter
    def locale(self, name: str) -> None:
        _locale.setlocale(_locale.LC_NUMERIC, name or "C")

    @property
    def blocked_modules(self) -> tuple[str, ...]:
        """Those for which `sys.modules` holds None, so that importing them fails."""
        return tuple(sorted(name for name, module in sys.modules.copy().items() if module is None))

    @blocked_modules.setter
    def blocked_modules(self, names: tuple[str, ...]) -> None:
        for name in self.blocked_modules:
            del sys.modules[name]
        sys.modules.update(self._hidden_modules)
        self._hidden_modules = {name: sys.modules[name] for name in names if name in sys.modules}
        sys.modules.update(dict.fromkeys(names))  # type: ignore[arg-type]

    @property
    def hooks(self) -> None:
        """Raises `Fallback` if this thread has a setting that a worker cannot be given."""
        if any(type(hook) in (FunctionType, MethodType) for hook in (sys.gettrace(), sys.getprofile())):
            raise Fallback(Code.HANDLER, "a debugger or a profiling function")
        if not (1 + _SMALLEST == 1 == 1 - _SMALLEST and _SMALLEST * 2 > 0):
            raise Fallback(Code.HANDLER, "an unusual floating-point mode")


python = _Settings()

RULES = Rules(
    reviewed=" ".join(sys.stdlib_module_names),
    bookkeeping={
        # For every package. Those of the last line are unittest's.
        "": """
            __doc__ __module__ __file__ __path__ __cached__ __loader__ __spec__ __builtins__ __warningregistry__
            __slotnames__ __annotations__ __annotations_cache__ __annotate_func__ __static_attributes__ _abc_impl
            __abstractmethods__ __dataclass_fields__ __dataclass_params__ __dict__ __weakref__ __orig_bases__
            __orig_class__ __parameters__ __classdictcell__ cache_token _hash _value2member_map_
            _classSetupFailed _class_cleanups tearDown_exceptions
        """,
        "random": "_sha512",  # It is imported when a string is first used as a seed.
        "typing": "_check_generic _collect_parameters",  # Importing typing_extensions replaces them.
    },
    carried=tuple(
        State(__name__, f"python.{name}", True)
        for name in ("decimal_context", "digits", "locale", "blocked_modules", "hooks")
    ),
    # argparse asks for the width of the terminal, to lay its help out.
    harmless="argparse:HelpFormatter.__init__",
    # Those that touch files or other processes raise audit events, by which they are recorded.
    pure="""
        _abc _ast _bisect _blake2 _bz2 _codecs _collections _contextvars _csv _datetime _decimal _functools _hashlib
        _heapq _io _json _locale.localeconv _lzma _md5 _opcode _operator _pickle _queue _random _sha1 _sha2 _sha256
        _sha3 _sha512 _sre _stat _statistics _string _struct _symtable _thread _tokenize _typing _warnings _weakref
        array ast binascii builtins cmath collections datetime decimal functools io itertools marshal math operator
        pyexpat re string types typing unicodedata weakref xml _elementtree zlib _zstd time.sleep time.struct_time
        os.DirEntry os.ScandirIterator os._path_normpath os._path_splitroot_ex os.close os.fspath os.fstat os.listdir
        os.mkdir os.remove os.rename os.replace os.rmdir os.unlink os._exit os.abort os.kill os.pipe os.putenv
        os.unsetenv os.strerror _hmac pickle.PickleBuffer sys.exit sys.getdefaultencoding sys.getsizeof
        sys.getfilesystemencodeerrors sys.getfilesystemencoding sys.intern
    """,
)
