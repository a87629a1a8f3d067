"""A job's checkpoints in durable storage. Pieces go first and the manifest last; deletion runs the other way."""

from collections.abc import Iterable, Iterator
from itertools import chain

from outlast.errors import CheckpointError, DamagedError
from outlast.format import manifest as manifests
from outlast.format.identity import CheckpointId, Piece
from outlast.format.manifest import Manifest
from outlast.format.sealed import Seal, hash_block, read_seal, trailer
from outlast.store.storage import open_storage
from outlast.wire.control import Retention

_MANIFEST = "manifest.json"


class Vault:
    def __init__(self, location: str, job: str) -> None:
        self.location, self.job = location, job
        self._storage = open_storage(location)

    def probe(self, node: str) -> None:
        """Prove that this node can write here."""
        self._storage.write(f".probe-{node}", [b"outlast"])
        self._storage.delete(f".probe-{node}")

    def put(self, seal: Seal, blocks: Iterable[memoryview]) -> None:
        key = f"{seal.label.checkpoint}/{seal.label.content.name}"
        self._storage.write(key, chain(blocks, [trailer(seal.label, seal.hashes)]))

    def commit(self, manifest: Manifest) -> None:
        for piece in manifest.pieces:
            try:
                self._storage.size(f"{manifest.checkpoint}/{piece.name}")
            except FileNotFoundError:
                raise CheckpointError(
                    f"rank {piece.rank} wrote its piece to {self.location}, but rank 0's node cannot see it: "
                    "checkpoint.durable must be shared by all nodes"
                ) from None
        self._storage.write(f"{manifest.checkpoint}/{_MANIFEST}", [manifests.encode(manifest)])

    def survey(self) -> tuple[list[Manifest], dict[CheckpointId, str]]:
        """The manifests, oldest first, and what is wrong with those that cannot be read."""
        found, damage = [], {}
        for checkpoint in self._checkpoints():
            key = f"{checkpoint}/{_MANIFEST}"
            try:
                data = self._storage.read(key, 0, self._storage.size(key))
                manifest = manifests.decode(data, f"{self.location}/{key}")
                if (manifest.job, manifest.checkpoint) != (self.job, checkpoint):
                    raise DamagedError(f"{self.location}/{key} belongs to another checkpoint")
                found.append(manifest)
            except FileNotFoundError:
                continue
            except DamagedError as error:
                damage[checkpoint] = str(error)
        return found, damage

    def seal_of(self, checkpoint: CheckpointId, piece: Piece) -> Seal:
        key = f"{checkpoint}/{piece.name}"
        try:
            seal = read_seal(lambda at, size: self._storage.read(key, at, size), self._storage.size(key), piece.name)
        except FileNotFoundError:
            raise DamagedError(f"{piece.name} is missing") from None
        seal.require(self.job, checkpoint, piece.name, piece)
        return seal

    def blocks(self, seal: Seal) -> Iterator[memoryview]:
        key = f"{seal.label.checkpoint}/{seal.label.content.name}"
        for number, block in enumerate(self._storage.stream(key, seal.size)):
            seal.check(number, hash_block(block))
            yield block

    def prune(self, newest: CheckpointId, retention: Retention) -> None:
        """Delete what `newest`, just committed, makes surplus. Only whole checkpoints count as kept."""

        def concerned(checkpoint: CheckpointId) -> bool:
            return checkpoint <= newest and not any(checkpoint in span for span in retention.spared)

        whole = [manifest for manifest in self.survey()[0] if concerned(manifest.checkpoint)]
        kept = {newest, *(manifest.checkpoint for manifest in whole[-retention.keep :])}
        if period := retention.keep_every:
            # The first of each period, so that the choice never changes once made.
            kept |= {*{manifest.time // period: manifest.checkpoint for manifest in reversed(whole)}.values()}
        for checkpoint in filter(concerned, self._checkpoints()):
            if checkpoint not in kept:
                self._storage.delete(f"{checkpoint}/{_MANIFEST}")
                self._storage.delete_folder(str(checkpoint))

    def _checkpoints(self) -> list[CheckpointId]:
        return sorted(filter(None, map(CheckpointId.parse, self._storage.folders())))
