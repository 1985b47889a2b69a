from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Frame(_message.Message):
    __slots__ = ("chunk", "header", "hello", "reports", "list", "call")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    header: Header
    hello: Hello
    reports: _containers.RepeatedCompositeFieldContainer[Report]
    list: bytes
    call: Call
    def __init__(self, chunk: _Optional[bytes] = ..., header: _Optional[_Union[Header, _Mapping]] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., reports: _Optional[_Iterable[_Union[Report, _Mapping]]] = ..., list: _Optional[bytes] = ..., call: _Optional[_Union[Call, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "peer", "settings", "shapes", "run", "list", "layout", "instance", "age", "challenge", "certificate", "signature", "refusal")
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
    class LayoutEntry(_message.Message):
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
    LIST_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    AGE_FIELD_NUMBER: _ClassVar[int]
    CHALLENGE_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    peer: str
    settings: _containers.ScalarMap[str, str]
    shapes: _containers.ScalarMap[str, str]
    run: str
    list: bytes
    layout: _containers.ScalarMap[str, str]
    instance: int
    age: float
    challenge: bytes
    certificate: bytes
    signature: bytes
    refusal: Refusal
    def __init__(self, protocol: _Optional[int] = ..., peer: _Optional[str] = ..., settings: _Optional[_Mapping[str, str]] = ..., shapes: _Optional[_Mapping[str, str]] = ..., run: _Optional[str] = ..., list: _Optional[bytes] = ..., layout: _Optional[_Mapping[str, str]] = ..., instance: _Optional[int] = ..., age: _Optional[float] = ..., challenge: _Optional[bytes] = ..., certificate: _Optional[bytes] = ..., signature: _Optional[bytes] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("kind", "reason")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FOR_NOW: _ClassVar[Refusal.Kind]
        MISMATCH: _ClassVar[Refusal.Kind]
        FOR_GOOD: _ClassVar[Refusal.Kind]
    FOR_NOW: Refusal.Kind
    MISMATCH: Refusal.Kind
    FOR_GOOD: Refusal.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    kind: Refusal.Kind
    reason: str
    def __init__(self, kind: _Optional[_Union[Refusal.Kind, str]] = ..., reason: _Optional[str] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("kind", "source", "target", "id", "hops", "answer")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STATUS: _ClassVar[Call.Kind]
        STOP: _ClassVar[Call.Kind]
        FINISHED: _ClassVar[Call.Kind]
        ANSWER: _ClassVar[Call.Kind]
    STATUS: Call.Kind
    STOP: Call.Kind
    FINISHED: Call.Kind
    ANSWER: Call.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    HOPS_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    kind: Call.Kind
    source: str
    target: str
    id: int
    hops: int
    answer: StatusReply
    def __init__(self, kind: _Optional[_Union[Call.Kind, str]] = ..., source: _Optional[str] = ..., target: _Optional[str] = ..., id: _Optional[int] = ..., hops: _Optional[int] = ..., answer: _Optional[_Union[StatusReply, _Mapping]] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("peer", "sequence", "nonce", "links", "shunned")
    PEER_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    SHUNNED_FIELD_NUMBER: _ClassVar[int]
    peer: str
    sequence: int
    nonce: int
    links: _containers.RepeatedScalarFieldContainer[str]
    shunned: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, peer: _Optional[str] = ..., sequence: _Optional[int] = ..., nonce: _Optional[int] = ..., links: _Optional[_Iterable[str]] = ..., shunned: _Optional[_Iterable[str]] = ...) -> None: ...

class Header(_message.Message):
    __slots__ = ("view", "sequence", "size", "votes", "tag", "source", "target")
    VIEW_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    VOTES_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    view: int
    sequence: int
    size: int
    votes: int
    tag: str
    source: str
    target: str
    def __init__(self, view: _Optional[int] = ..., sequence: _Optional[int] = ..., size: _Optional[int] = ..., votes: _Optional[int] = ..., tag: _Optional[str] = ..., source: _Optional[str] = ..., target: _Optional[str] = ...) -> None: ...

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
    __slots__ = ("others", "seconds", "list")
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    others: _containers.RepeatedScalarFieldContainer[str]
    seconds: float
    list: bool
    def __init__(self, others: _Optional[_Iterable[str]] = ..., seconds: _Optional[float] = ..., list: bool = ...) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("peer", "state", "iteration", "epoch", "last_iteration", "stepsize", "loss", "scores", "links", "members", "bytes_sent", "seconds", "hung", "epsilon", "relays", "listed", "list_number", "run", "others", "list", "through")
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
    RELAYS_FIELD_NUMBER: _ClassVar[int]
    LISTED_FIELD_NUMBER: _ClassVar[int]
    LIST_NUMBER_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    THROUGH_FIELD_NUMBER: _ClassVar[int]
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
    relays: _containers.RepeatedScalarFieldContainer[str]
    listed: _containers.RepeatedScalarFieldContainer[str]
    list_number: int
    run: str
    others: _containers.RepeatedCompositeFieldContainer[StatusReply]
    list: bytes
    through: str
    def __init__(self, peer: _Optional[str] = ..., state: _Optional[str] = ..., iteration: _Optional[int] = ..., epoch: _Optional[float] = ..., last_iteration: _Optional[int] = ..., stepsize: _Optional[float] = ..., loss: _Optional[float] = ..., scores: _Optional[_Mapping[str, float]] = ..., links: _Optional[_Mapping[str, str]] = ..., members: _Optional[_Iterable[str]] = ..., bytes_sent: _Optional[int] = ..., seconds: _Optional[float] = ..., hung: bool = ..., epsilon: _Optional[float] = ..., relays: _Optional[_Iterable[str]] = ..., listed: _Optional[_Iterable[str]] = ..., list_number: _Optional[int] = ..., run: _Optional[str] = ..., others: _Optional[_Iterable[_Union[StatusReply, _Mapping]]] = ..., list: _Optional[bytes] = ..., through: _Optional[str] = ...) -> None: ...

class StopRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StopReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ApplyRequest(_message.Message):
    __slots__ = ("list",)
    LIST_FIELD_NUMBER: _ClassVar[int]
    list: bytes
    def __init__(self, list: _Optional[bytes] = ...) -> None: ...

class ApplyReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
