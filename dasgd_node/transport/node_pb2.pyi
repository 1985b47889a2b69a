from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Frame(_message.Message):
    __slots__ = ("chunk", "header", "hello", "reports")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    header: Header
    hello: Hello
    reports: _containers.RepeatedCompositeFieldContainer[Report]
    def __init__(self, chunk: _Optional[bytes] = ..., header: _Optional[_Union[Header, _Mapping]] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., reports: _Optional[_Iterable[_Union[Report, _Mapping]]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "peer", "settings", "shapes", "run")
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class ShapesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    SHAPES_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    peer: str
    settings: _containers.ScalarMap[str, str]
    shapes: _containers.ScalarMap[str, str]
    run: str
    def __init__(self, protocol: _Optional[int] = ..., peer: _Optional[str] = ..., settings: _Optional[_Mapping[str, str]] = ..., shapes: _Optional[_Mapping[str, str]] = ..., run: _Optional[str] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("peer", "sequence", "nonce", "links")
    PEER_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    peer: str
    sequence: int
    nonce: int
    links: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, peer: _Optional[str] = ..., sequence: _Optional[int] = ..., nonce: _Optional[int] = ..., links: _Optional[_Iterable[str]] = ...) -> None: ...

class Header(_message.Message):
    __slots__ = ("view", "sequence", "size", "votes", "tag")
    VIEW_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    VOTES_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    view: int
    sequence: int
    size: int
    votes: int
    tag: str
    def __init__(self, view: _Optional[int] = ..., sequence: _Optional[int] = ..., size: _Optional[int] = ..., votes: _Optional[int] = ..., tag: _Optional[str] = ...) -> None: ...

class ProbeRequest(_message.Message):
    __slots__ = ("padding", "reply_bytes", "hello", "speed")
    PADDING_FIELD_NUMBER: _ClassVar[int]
    REPLY_BYTES_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    SPEED_FIELD_NUMBER: _ClassVar[int]
    padding: bytes
    reply_bytes: int
    hello: Hello
    speed: Speed
    def __init__(self, padding: _Optional[bytes] = ..., reply_bytes: _Optional[int] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., speed: _Optional[_Union[Speed, _Mapping]] = ...) -> None: ...

class ProbeReply(_message.Message):
    __slots__ = ("padding", "hello")
    PADDING_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    padding: bytes
    hello: Hello
    def __init__(self, padding: _Optional[bytes] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ...) -> None: ...

class Speed(_message.Message):
    __slots__ = ("round_trip", "sending", "receiving")
    ROUND_TRIP_FIELD_NUMBER: _ClassVar[int]
    SENDING_FIELD_NUMBER: _ClassVar[int]
    RECEIVING_FIELD_NUMBER: _ClassVar[int]
    round_trip: float
    sending: float
    receiving: float
    def __init__(self, round_trip: _Optional[float] = ..., sending: _Optional[float] = ..., receiving: _Optional[float] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("peer", "state", "iteration", "epoch", "last_iteration", "stepsize", "loss", "scores", "links", "members", "bytes_sent", "seconds", "hung", "epsilon")
    class ScoresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class LinksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PEER_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ITERATION_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    LAST_ITERATION_FIELD_NUMBER: _ClassVar[int]
    STEPSIZE_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    HUNG_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    peer: str
    state: str
    iteration: int
    epoch: float
    last_iteration: int
    stepsize: float
    loss: float
    scores: _containers.ScalarMap[str, float]
    links: _containers.ScalarMap[str, str]
    members: _containers.RepeatedScalarFieldContainer[str]
    bytes_sent: int
    seconds: float
    hung: bool
    epsilon: float
    def __init__(self, peer: _Optional[str] = ..., state: _Optional[str] = ..., iteration: _Optional[int] = ..., epoch: _Optional[float] = ..., last_iteration: _Optional[int] = ..., stepsize: _Optional[float] = ..., loss: _Optional[float] = ..., scores: _Optional[_Mapping[str, float]] = ..., links: _Optional[_Mapping[str, str]] = ..., members: _Optional[_Iterable[str]] = ..., bytes_sent: _Optional[int] = ..., seconds: _Optional[float] = ..., hung: bool = ..., epsilon: _Optional[float] = ...) -> None: ...

class StopRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StopReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
