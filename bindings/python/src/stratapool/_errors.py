"""The package's exceptions. Running out of memory raises the framework's own instead."""


class Error(RuntimeError):
    """A call into stratapool failed."""


class NoGpuError(Error):
    """There is no CUDA driver, no such device, or the framework was built without CUDA."""


class TooLateError(Error):
    """The framework has already allocated from its own pool."""
