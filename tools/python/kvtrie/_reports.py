"""What an archive's methods return."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Session:
    name: str
    format: str  # ggsq, ggsn, safetensors, hdf5 or opaque
    codec: str
    tokens: int | None
    source_bytes: int
    model_name: str  # both are empty if no model was recorded
    model_fingerprint: str
    labels: dict[str, str]


@dataclass(frozen=True)
class Added(Session):
    shared_tokens: int  # whose rows were in the archive already


@dataclass(frozen=True)
class Prefix:
    name: str
    tokens: int
    lossy: bool  # or it continues a lossy session


@dataclass(frozen=True)
class SessionDetails(Session):
    """All that an archive knows of a session. Times count from 1970."""

    origin: str  # computed, imported, continued or shifted
    max_kl: float | None  # for a lossy session, the divergence that was asked for
    stored_bytes: int  # all that it needs, whether or not that is shared
    own_bytes: int  # what removing it, and no other, would free
    modified_ns: int
    stored_s: int
    last_used_s: int | None
    uses: int


@dataclass(frozen=True)
class Inventory:
    sessions: list[SessionDetails]
    damaged: list[str]  # sessions whose records cannot be read
    archive_bytes: int
    source_bytes: int
    reclaimable_bytes: int  # what `compact` would free
    bytes: dict[str, int]  # by what they hold, such as rows or profiles


@dataclass(frozen=True)
class Checked:
    ok: bool  # There is none of the following.
    damaged: dict[str, str]  # the cause, by the session's name
    without_model: list[str]  # Only their checksums could be checked.
    index_damaged: bool
    records_lost: bool

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True)
class Compacted:
    evicted: list[str]
    reduced: list[str]  # to their tokens, in place of being evicted
    sessions_kept: int
    bytes_before: int
    archive_bytes: int  # After a dry run this is an estimate.


@dataclass(frozen=True)
class Copied:
    names: list[str]
    lost: list[str]  # Only `repair` leaves sessions out.
    archive_bytes: int
    bytes_added: int
