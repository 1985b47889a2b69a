import pytest
from hypothesis import given
from hypothesis import strategies as st

from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport import wire

CHUNK = wire.CHUNK_BYTES
sizes = st.integers(0, 300) | st.sampled_from([16383, 16384, CHUNK - 1, CHUNK, 2 * CHUNK + 1])


def frames_of(size):
    data = bytes(range(256)) * (size // 256) + bytes(size % 256)
    return data, wire.parcel_frames(pb.Header(sequence=7, size=size), memoryview(data))


def assembled(frames):
    assembler = wire.Assembler()
    return [assembler.add(*wire.parse(frame), limit=1 << 20) for frame in frames]


@given(sizes)
def test_a_parcel_is_handed_on_once_and_only_when_whole(size):
    data, frames = frames_of(size)
    *early, parcel = assembled([wire.HEARTBEAT, *frames])
    assert not any(early)
    assert (parcel.header.sequence, parcel.data.tobytes()) == (7, data)


@given(sizes)
def test_frames_are_protobuf_that_any_implementation_reads_and_writes(size):
    data, frames = frames_of(size)
    parsed = [pb.Frame.FromString(frame) for frame in frames]
    assert b"".join(frame.chunk for frame in parsed) == data
    # Another implementation may put the fields in any order.
    reordered = [
        pb.Frame(header=frame.header if frame.HasField("header") else None).SerializeToString()
        + pb.Frame(chunk=frame.chunk).SerializeToString()
        for frame in parsed
    ]
    assert assembled(reordered)[-1].data.tobytes() == data


@given(st.binary(max_size=40))
def test_any_bytes_are_read_as_protobuf_reads_them_or_refused(raw):
    try:
        expected = pb.Frame.FromString(raw)
    except Exception:
        with pytest.raises(wire.Misbehaviour):
            wire.parse(raw)
    else:
        assert wire.parse(raw)[0].header == expected.header
