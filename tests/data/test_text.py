"""From rows of text to tokens."""

import numpy as np
import pytest

from dasgd_node.data.catalogue import read_source
from dasgd_node.errors import InputError
from dasgd_node.privacy.gate import Gate
from dasgd_node.topology.reading import parse_topology
from tests.harness import ring
from tests.models import tiny
from tests.models.tiny import ids


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: family(tmp_path_factory.mktemp("model")) for family in (tiny.bert, tiny.gpt)}


@pytest.fixture
def read(tmp_path, models):
    def opened(content, file="rows.jsonl", inputs=None, **keys):
        (tmp_path / file).write_bytes(content.encode())
        model = models[tiny.bert if "target" in keys else tiny.gpt]
        document = ring(1, edges=[], model=model, data={"name": "text", "path": file} | keys)
        source = read_source(parse_topology(document, tmp_path), "n0")
        agreed = source.agree(Gate.alone("n0"))
        agreed["inputs"] |= inputs or {}
        data = source.open(agreed)
        batch = data.train.take(np.arange(len(data.train)), False)
        return data, agreed["classes"], {key: value.tolist() for key, value in batch.items()}

    return opened


@pytest.mark.parametrize(
    ("file", "content", "keys"),
    [
        ("a.csv", 'Sentence;Mood\n"so\ngood";yes\n;no\nbad;no\n', {"name": "csv"}),
        ("a.tsv", "mood\ttext\tyear\nyes\tso good\t1\nno\tbad\t2\n\tdull\t3\n", {}),
        (
            "a.txt",
            '\ufeff{"text":"so\u2028good","mood":"yes"}\r\n\r\n{"Mood":"no","TEXT":"bad"}',
            {},
        ),
        ("a.jsonl", '{"text":"so good","mood":"yes","x":[]}\n{"text":"bad","mood":"no"}\n{}', {}),
    ],
)
def test_each_form_of_file_gives_the_same_batch(read, file, content, keys):
    _, classes, batch = read(content, file, target="mood", **keys)
    assert classes == ["no", "yes"]
    assert batch == {
        "input_ids": [ids("[CLS] so good"), ids("[CLS] bad [PAD]")],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
        "labels": [1, 0],
    }


def test_a_language_model_learns_where_texts_end_but_not_padding_or_a_cut(read, caplog):
    *_, batch = read('{"text": "good"}\n{"text": "the film was so bad"}', max_length=4)
    assert batch["labels"] == [[*ids("good [END]"), -100, -100], ids("the film was so")]
    assert batch["attention_mask"] == [[1, 1, 0, 0], [1, 1, 1, 1]]
    assert "50.0% of the texts are cut to 4 tokens" in caplog.text


def test_a_fixed_length_does_not_depend_on_the_rows(read):
    *_, batch = read('{"text": "good"}', inputs={"fixed_length": True}, max_length=6)
    assert batch["attention_mask"] == [[1, 1, 0, 0, 0, 0]]


def test_a_pair_of_columns_is_two_segments(read):
    *_, batch = read("b,a,y\nso good,film,x\nbad,plot,z\n", "a.csv", text=["a", "b"], target="y")
    assert batch["input_ids"][0] == ids("[CLS] film so good")
    assert batch["token_type_ids"][0] == [0, 0, 1, 1]


def test_a_persons_texts_stay_together(read):
    rows = "text,patient_id,author\ngood,7,a\nbad,8,a\ndull,7,b\n"
    assert read(rows, "a.csv")[0].people.of_row.tolist() == [0, 1, 0]
    assert read(rows, "a.csv", group="author")[0].people.of_row.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("content", "told"),
    [
        ('{"text": "good"}\n{"text": "ba', "row 2: Unterminated string"),
        ('[{"text": "good"}]', "row 1: it is no object"),
        ('{"text": "good"}\n{"text": ["so", "bad"]}', "row 2: 'text' holds a list"),
        ('{"text": "good", "text": "bad"}', "two keys are named 'text'"),
        ('{"text": "\\ud83d"}', "row 1 is not UTF-8"),
        ('{"title": "good", "body": "bad"}', "set data.text to the column"),
        ('{"text": null}', "no row has text"),
        ("\n", "is empty"),
    ],
)
def test_a_bad_file_is_named_with_its_row(read, content, told):
    with pytest.raises(InputError, match=told):
        read(content)
