"""Every error that jitnet raises on purpose. Each is also the built-in type that a caller would think to catch."""


class JitnetError(Exception):
    """The base of all of jitnet's errors."""


class ArgumentError(JitnetError, ValueError):
    """An option has a value that makes no sense."""


class ArgumentTypeError(JitnetError, TypeError):
    """An argument is the wrong kind of thing."""


class UnknownNameError(JitnetError, KeyError, ValueError):
    """Nothing is registered or stored under a name."""

    __str__ = Exception.__str__  # KeyError would put the whole message in quotes


class DataError(JitnetError, ValueError):
    """Inputs, targets or weights hold values that cannot be used."""


class ShapeError(DataError):
    """An array or a layer's input has the wrong shape."""


class StateError(JitnetError, RuntimeError):
    """A call came at the wrong time, such as `backward` before `forward`."""


class DivergenceError(JitnetError, FloatingPointError):
    """The loss or the weights stopped being finite."""


class GradientError(JitnetError, AssertionError):
    """`check_gradients` found a backward pass that is not the derivative of its forward pass."""


class FileFormatError(JitnetError, ValueError):
    """A file is damaged or is not of the expected kind."""


class FileAccessError(JitnetError, OSError):
    """A file or folder cannot be read or written."""


class MissingFileError(FileAccessError, FileNotFoundError):
    """A file or folder does not exist."""


class ConfigError(JitnetError, ValueError):
    """A config has an unknown key or a bad value."""


class MissingExtraError(JitnetError, ImportError):
    """A feature needs a library that is not installed."""


class ConversionError(JitnetError, ValueError):
    """A model holds something that has no counterpart where it is going."""


class TooLargeError(JitnetError, MemoryError):
    """A network, a batch or a file would not fit in memory."""


class DeviceError(JitnetError, RuntimeError):
    """There is no GPU to be had, it has failed, or the processor lacks what was asked for."""


class DeviceMemoryError(DeviceError, MemoryError):
    """The GPU's memory is full."""
