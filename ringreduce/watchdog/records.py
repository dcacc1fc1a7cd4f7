"""What the judge knows of each rank."""

from __future__ import annotations

from dataclasses import dataclass, field

from ringreduce.watchdog.plan import Message, Wait


@dataclass
class Record:
    """Times are on the judge's clock."""

    host: str
    watched: bool = False  # Its warden is, or was until a failure, in touch.
    quiet_since: float | None = None
    unreachable_since: float | None = None
    lost: bool = False  # Its warden has vanished, perhaps with its host.

    waits: list[Wait] = field(default_factory=list)
    waiting_since: float = 0.0
    stuck_since: float | None = None  # No thread of it can submit anything.
    episode: int = 0

    generation: int = 0  # How often it has called shutdown().
    between_jobs: bool = False
    exiting: bool = False
    gone: bool = False
    code: int | None = None  # As in subprocess.
    wanted_code: int = 0  # That of a sys.exit() which its other threads hold up.
    raised: str = ""
    blames: int | None = None  # It raised only because this rank had left.

    @property
    def failed(self) -> bool:
        """By its own doing."""
        if self.raised:
            return self.blames is None
        return bool(self.code) or (self.gone and self.code is None and not self.between_jobs)

    @property
    def ended_suddenly(self) -> bool:
        return bool(self.raised) or not self.between_jobs or (self.code or 0) < 0

    @property
    def running(self) -> bool:
        return self.watched and not (self.gone or self.lost) and self.silent_since is None

    @property
    def can_answer(self) -> bool:
        return self.running and not self.exiting

    @property
    def silent_since(self) -> float | None:
        times = [each for each in (self.quiet_since, self.unreachable_since) if each is not None]
        return min(times) if times and not self.gone else None

    def has_left(self, wait: Wait) -> bool:
        """It will never again take part in that operation's process set."""
        return self.exiting or self.generation > int(wait.group.partition(" ")[0])

    def update(self, message: Message, now: float) -> None:
        kind = message["kind"]
        if kind == "awake":
            self.watched, self.quiet_since = True, None
        elif kind == "quiet":
            self.quiet_since = now
        elif kind == "waits":
            self.waits = [Wait(*each) for each in message["waits"]]
            self.waiting_since, self.episode = now - message["age"], message["episode"]
            self.stuck_since = now if message["stuck"] else None
        elif kind == "left":
            self.generation, self.between_jobs = message["generation"], True
        elif kind == "joined":
            self.between_jobs = False
        elif kind == "raised":
            self.raised = f"{message['summary']}\n{message['where']}"
            self.blames = message["blames"]
        elif kind == "wants_exit":
            self.wanted_code = message["code"]
        elif kind == "status":
            self.code = message["code"]
        elif kind == "gone":
            self.gone, self.code = True, message["code"] or self.code
        elif kind == "detached":
            self.watched = False
        if kind in ("left", "exiting", "status", "gone", "detached"):
            self.waits, self.stuck_since = [], None
            self.exiting |= kind in ("exiting", "status", "gone")
