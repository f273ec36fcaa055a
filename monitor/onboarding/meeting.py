"""Samples large folders so that the sampled outcomes match the sampled predictions, for `init` and `check`.

The first events of two folders need not belong together. Labels may have been collected for a year and captures kept
for a month, or labelling may have begun last week. A few events of many files are then *skimmed* for the ids of the
other side, and the sample starts with the files that have some. An event that matches nothing is kept, so a poor join
still shows.
"""

from collections.abc import Sequence

from monitor.ingest.batch import KINDS, Document, Kind, Records
from monitor.ingest.files.headers import Headers
from monitor.ingest.files.location import DataFile
from monitor.ingest.files.reader import Files
from monitor.onboarding import samples
from monitor.onboarding.profile import profile
from monitor.onboarding.samples import Sampled, read_files
from monitor.onboarding.unpacking import Sample, unpack_sample

MIN_MEETING_SHARE = 0.1
"""The first events are kept if this share of the smaller sample matches the other."""
MAX_SKIMMED_FILES, MAX_SKIMMED_BYTES = 2000, 1 << 30
"""The skimmed files are spread evenly. A bucket's objects are downloaded whole, so their sizes are limited too."""
_WEIGHED_MESSAGES = 50
_FILE = "$file"
"""The key under which a skimmed message has the number of its file."""

Listed = Sequence[tuple[DataFile, Kind]]


def read_meeting_samples(files: Listed, headers: Headers) -> Sampled:
    """Returns the first events of the files, or else those of the files in which predictions and outcomes meet."""
    first = read_files(files, headers, _events_per_message)
    found = {kind: [file for file, own in files if own == kind and not file.is_named] for kind in KINDS}
    movable = [kind for kind in reversed(KINDS) if kind in first.cut and len(found[kind]) > 1]
    if not movable or {records.kind for records in first.sources} != {*KINDS}:
        return first
    sides = {kind: unpack_sample(first.messages(kind), kind) for kind in KINDS}
    ids = {kind: _ids(side) for kind, side in sides.items()}
    met = len(ids["prediction"].keys() & ids["outcome"].keys())
    if met >= MIN_MEETING_SHARE * min(len(side.rows) for side in sides.values()):
        return first
    for kind in movable:
        wanted = ids["outcome" if kind == "prediction" else "prediction"]
        if not (chosen := _files_with(wanted, found[kind], kind, headers)):
            continue
        named = [file for file, own in files if own == kind and file.is_named]
        ordered = [(file, kind) for file in (*named, *dict.fromkeys(chosen + found[kind]))]
        moved = read_files(ordered, headers, _events_per_message)
        if len(wanted.keys() & _ids(unpack_sample(moved.messages(kind), kind))) > met:
            kept = [records for records in first.sources if records.kind != kind]
            return Sampled(moved.sources + kept if kind == "prediction" else kept + moved.sources, first.cut)
    return first


def _events_per_message(records: Records) -> float:
    """Estimates how many events a batch's messages hold, so that a sample of large calls has few of them."""
    # An odd step takes both of KServe's halves, which often alternate.
    tried = [each for each in records.payloads[:: len(records.payloads) // _WEIGHED_MESSAGES | 1] if type(each) is dict]
    return max(len(unpack_sample(tried, records.kind or "prediction").rows) / max(len(tried), 1), 1)


def _ids(sample: Sample) -> dict[str, int]:
    """Returns the values of the fields that may join the events, each with a row that has it.

    Customers come back in any period, so a field that repeats counts only if no field is unique.
    """
    columns = [
        column for column in profile(sample.rows) if column.is_id and not column.is_structure and column.path != _FILE
    ]
    unique = [column for column in columns if column.is_unique]
    chosen = unique if unique and sample.kind == "prediction" else columns
    return {text: row for column in chosen for row, text in column.texts.items()}


def _files_with(wanted: dict[str, int], files: list[DataFile], kind: Kind, headers: Headers) -> list[DataFile]:
    """Returns the files whose first events have a wanted id, each with the files around it that were not skimmed."""
    downloaded = sum(file.size for file in files if file.bucket)
    step = max(-(-len(files) // MAX_SKIMMED_FILES), -(-downloaded // MAX_SKIMMED_BYTES))
    skimmed = files[::step]
    source = Files([(file, kind) for file in skimmed], headers, max(samples.SAMPLE_SIZE // len(skimmed), 1))
    messages = list[Document]()
    for records in source.read():
        rows = zip(Files.indexes_of(records).tolist(), records.payloads, strict=True)
        messages += [row | {_FILE: index * step} for index, row in rows if isinstance(row, dict)]
    sample = unpack_sample(messages, kind)
    if sample.is_cut:  # The messages hold many events each, so fewer of them cover all the files.
        used = len({*map(id, sample.messages)}) or 1
        sample = unpack_sample(messages[:: -(-len(messages) // used)], kind)
    hits = sorted({sample.messages[row][_FILE] for text, row in _ids(sample).items() if text in wanted})
    after = [at for hit in hits for at in range(hit, min(hit + step, len(files)))]
    before = [at for hit in hits for at in range(hit - 1, max(hit - step, -1), -1)]
    return [files[at] for at in after + before]
