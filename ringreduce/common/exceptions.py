"""The exceptions, where Horovod scripts import them from."""

from ringreduce.errors import HorovodInternalError as HorovodInternalError


class HostsUpdatedInterrupt(RuntimeError):
    """Never raised. It is here for the scripts that catch it."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    """Never raised, since one build serves every version of a framework."""
