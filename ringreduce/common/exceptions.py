"""The exceptions, where Horovod scripts import them from."""

from ringreduce.errors import HorovodInternalError as HorovodInternalError


class HostsUpdatedInterrupt(RuntimeError):
    """Raised by commit() when the hosts have changed. elastic.run then ends the rank, for a relaunch."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    """Never raised, since one build serves every version of a framework."""
