"""Hugging Face and timm models: built for a run, rebuilt from its folder, and exported."""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dasgd_node.data.card import PRETRAINED, Card
from dasgd_node.data.hub import ADAPTER_CONFIG, CONFIG, ModelFiles, loading
from dasgd_node.errors import InputError
from dasgd_node.models.built_in import Shape
from dasgd_node.models.normalisation import GROUPS
from dasgd_node.topology.model import Lora, Model

log = logging.getLogger("dasgd")

_GENERATION_CONFIG = "generation_config.json"


class Pretrained:
    """A model by its name. `build` leaves in `files` all but the weights that rebuild it."""

    def __init__(self, spec: Model, base: Path) -> None:
        self._source, self._lora = ModelFiles.find(spec, base), spec.lora
        local = spec.local_folder(base)
        self._origin = str(local.resolve() if local else spec.name)
        self.files: dict[str, bytes] = {}
        if self._source.is_timm and spec.lora:
            raise InputError("model.lora is for text models; try `freeze: backbone`")

    def build(
        self, shape: Shape | None, outputs: int | None, preprocessing: Mapping[str, Any]
    ) -> nn.Module:
        source, inputs = self._source, preprocessing.get("inputs") or {}
        with loading(f"cannot load the model {source.name}"), tempfile.TemporaryDirectory() as kept:
            if inputs.get("kind") == "text":
                model = self._text_model(inputs, preprocessing["classes"], Path(kept))
            elif source.is_timm:
                model = _timm_model(source, shape, outputs, pretrained=True)
                (Path(kept) / CONFIG).write_bytes((source.folder / CONFIG).read_bytes())
            else:
                raise InputError(
                    f"{source.name} is no timm model, so it needs `data: {{name: text, ...}}`"
                )
            written = (file for file in Path(kept).iterdir() if file.is_file())
            self.files = {f"{PRETRAINED}/{file.name}": file.read_bytes() for file in written}
        return model.train()

    def _text_model(
        self, inputs: Mapping[str, Any], classes: list[str] | None, kept: Path
    ) -> nn.Module:
        source, causal = self._source, inputs["causal"]
        config, tokenizer = source.text_config(), source.tokenizer()
        config.pad_token_id = tokenizer.pad_token_id
        if not causal:
            config.id2label = dict(enumerate(classes or ["value"]))
            config.label2id = {label: place for place, label in config.id2label.items()}
            config.problem_type = "single_label_classification" if classes else "regression"
            tokenizer.model_max_length = inputs["max_length"]
        model, report = _auto_class(causal).from_pretrained(
            source.folder,
            config=config,
            trust_remote_code=False,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        fresh = _fresh_layers(model, report, source.name)
        for part in (model.config, tokenizer, *([model.generation_config] if causal else [])):
            part.save_pretrained(kept)
        # Training would only fill the cache of keys and values, and never read it.
        model.config.use_cache = False
        if causal and model.loss_type is None:
            model.loss_type = "ForCausalLM"
        if self._lora:
            model = _with_lora(model, self._lora, causal, fresh)
            (adapter := model.peft_config["default"]).base_model_name_or_path = self._origin
            adapter.save_pretrained(kept)
        return model


def rebuilt(files: ModelFiles, card: Card) -> nn.Module:
    """A finished run's model from the `files` that it kept, still without its weights."""
    with loading(f"cannot rebuild the model from {files.folder}"):
        if files.is_timm:
            return _timm_model(files, card.shape, card.outputs, pretrained=False)
        import peft
        from transformers import GenerationConfig

        model = _auto_class(card.generates).from_config(
            files.text_config(), trust_remote_code=False, dtype=torch.float32
        )
        if (files.folder / _GENERATION_CONFIG).exists():
            model.generation_config = GenerationConfig.from_pretrained(files.folder)
        if (files.folder / ADAPTER_CONFIG).exists():
            adapter = peft.LoraConfig.from_pretrained(str(files.folder))
            # PEFT takes the base's name from the model.
            model.name_or_path = adapter.base_model_name_or_path
            model = peft.get_peft_model(model, adapter)
        return model


def export(model: Any, files: ModelFiles, card: Card, folder: Path, merge: bool) -> str:
    """Fill `folder` in the library's own format, and return the call that loads `{0}`."""
    with loading("cannot export the model"):
        if files.is_timm:
            _export_timm(model, card, folder)
            return "timm.create_model('local-dir:{0}', pretrained=True)"
        files.tokenizer().save_pretrained(folder)
        loader = f"{_auto_class(card.generates).__name__}.from_pretrained"
        adapted = (files.folder / ADAPTER_CONFIG).exists()
        if merge or not adapted:
            (model.merge_and_unload() if adapted else model).save_pretrained(folder)
            return f"{loader}('{{0}}')"
        model.save_pretrained(folder, save_embedding_layers=False)
        if card.generates:
            return f"{loader}('{{0}}')"
        # An adapter has no place for the labels, and a config.json beside it means a whole model.
        model.config.save_pretrained(folder / "labels")
        return f"{loader}('{{0}}', config=AutoConfig.from_pretrained('{{0}}/labels'))"


def _auto_class(causal: bool) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    return AutoModelForCausalLM if causal else AutoModelForSequenceClassification


def _fresh_layers(model: Any, report: Mapping[str, Any], name: str) -> list[str]:
    """The layers that the files had no weights for. Only those of the head may lack them."""
    tensors = [*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]
    layers = sorted({tensor.rpartition(".")[0] for tensor in tensors})
    for layer in layers:
        if layer.startswith(f"{model.base_model_prefix}.") and ".pooler" not in layer:
            raise InputError(f"the weights of {name} do not fit its {CONFIG}, first at '{layer}'")
    if layers:
        log.info(
            "%s has no weights for these layers, which start afresh: %s", name, ", ".join(layers)
        )
    return layers


def _with_lora(model: Any, lora: Lora, causal: bool, fresh: list[str]) -> Any:
    import peft

    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    targets = lora.target_modules or usual.get(model.config.model_type, ["all-linear"])
    # PEFT trains the head by itself. Any other new layer must be part of the adapter too.
    new = [layer for layer in fresh if layer.partition(".")[0] not in ("classifier", "score")]
    adapter = peft.LoraConfig(
        task_type="CAUSAL_LM" if causal else "SEQ_CLS",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        target_modules="all-linear" if targets == ["all-linear"] else list(targets),
        modules_to_save=new or None,
    )
    return peft.get_peft_model(model, adapter)


def _timm_model(
    files: ModelFiles, shape: Shape | None, outputs: int | None, pretrained: bool
) -> nn.Module:
    import timm

    if shape is None or outputs is None or len(shape) != 3:
        raise InputError(f"model.name: {files.name} needs images, each with a target")
    sizes: dict[str, Any] = {"num_classes": outputs, "in_chans": shape[0]}
    if files.config.get("pretrained_cfg", files.config).get("fixed_input_size"):
        sizes["img_size"] = tuple(shape[1:])
    return timm.create_model(f"local-dir:{files.folder}", pretrained=pretrained, **sizes)


def _export_timm(model: nn.Module, card: Card, folder: Path) -> None:
    from timm.models import save_for_hf

    if any(name.endswith(f".{GROUPS}") for name in model.state_dict()):
        raise InputError(
            "private training replaced this model's BatchNorm layers, so timm cannot load it; "
            "use dasgd_node.load_model, or train with `freeze: backbone`"
        )
    # Pictures were stretched, not cropped.
    inputs = card.inputs or {}
    resize = inputs.get("resize", "bilinear")
    reading = {"crop_pct": 1.0, "crop_mode": "squash", "interpolation": resize}
    if inputs.get("mean"):
        white = inputs["white"] or 1
        reading["mean"] = [value / white for value in inputs["mean"]]
        reading["std"] = [value / white for value in inputs["deviation"]]
    save_for_hf(
        model.to(memory_format=torch.contiguous_format),
        str(folder),
        model_config={"label_names": card.classes},
        safe_serialization=True,
        data_config=reading | {"input_size": card.shape},
    )
