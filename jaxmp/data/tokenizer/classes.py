"""Rebuilds the tokenizer classes of transformers on the `tokenizers` library alone.

AutoTokenizer takes a tokenizer.json as it is only for the generic class. Any other class keeps the
file's vocabulary, and builds the normalizer, pre-tokenizer and decoder anew from the settings in
tokenizer_config.json. So the same file gives other ids under another class, in jaxmp as well.
"""

import base64
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxmp.utils import extras

type Settings = Mapping[str, Any]

_SPACE = "▁"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclasses.dataclass(frozen=True)
class TokenizerClass:
    """Describes one of transformers' tokenizer classes.

    `architecture` is the one whose batches frame a text as the class does. `model` is WordPiece,
    BPE or Unigram, and `files` can stand in for a tokenizer.json. `build(stored, settings)` makes
    the class's `tokenizers.Tokenizer`, with no added tokens.
    """

    name: str
    architecture: str | None = None
    model: str | None = None
    files: tuple[str, ...] = ()
    defaults: Settings = dataclasses.field(default_factory=dict)
    build: Callable[[Any, Settings], Any] | None = None

    def can_read(self, stored: Any) -> bool:
        """Returns whether a tokenizer.json has the kind of vocabulary that this class expects."""
        is_byte_level = any(steps(stored.pre_tokenizer, "ByteLevel"))
        model = type(stored.model).__name__
        return model == self.model and is_byte_level == (self.files == _BYTE_LEVEL_FILES)


def steps(stage: Any, kind: str) -> Iterator[dict[str, Any]]:
    """Yields the settings of each step of one kind in a normalizer or pre-tokenizer."""
    waiting = [] if stage is None else [json.loads(stage.__getstate__())]
    for step in waiting:
        waiting += step.get("normalizers") or step.get("pretokenizers") or []
        if step["type"] == kind:
            yield step


def _library() -> Any:
    return extras.require("tokenizers")


def _with_model(model: Any, **options: Any) -> Any:
    for name, value in options.items():
        setattr(model, name, value)
    return _library().Tokenizer(model)


def _bpe(stored: Any, **options: Any) -> Any:
    plain = {"dropout": None, "unk_token": None, "fuse_unk": False, "byte_fallback": False}
    plain |= {"continuing_subword_prefix": None, "end_of_word_suffix": None, "ignore_merges": False}
    return _with_model(stored.model, **plain | options)


def _bert(stored: Any, settings: Settings) -> Any:
    library = _library()
    backend = _with_model(
        stored.model,
        unk_token=str(settings["unk_token"]),
        continuing_subword_prefix="##",
        max_input_chars_per_word=100,
    )
    backend.normalizer = library.normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    backend.pre_tokenizer = library.pre_tokenizers.BertPreTokenizer()
    backend.decoder = library.decoders.WordPiece()
    return backend


def _gpt2(stored: Any, settings: Settings) -> Any:
    library, backend = _library(), _bpe(stored)
    adds_space = bool(settings.get("add_prefix_space"))
    backend.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=adds_space)
    backend.decoder = library.decoders.ByteLevel()
    return backend


def _gpt_neox(stored: Any, settings: Settings) -> Any:
    backend = _gpt2(stored, settings)
    backend.normalizer = _library().normalizers.NFC()
    return backend


def _qwen2(stored: Any, settings: Settings) -> Any:
    library, backend = _library(), _gpt_neox(stored, settings)
    words = library.pre_tokenizers.Split(library.Regex(_QWEN_WORDS), "isolated")
    to_bytes = backend.pre_tokenizer
    to_bytes.use_regex = False
    backend.pre_tokenizer = library.pre_tokenizers.Sequence([words, to_bytes])
    return backend


def _llama(stored: Any, settings: Settings) -> Any:
    library, backend = _library(), _bpe(stored, fuse_unk=True, byte_fallback=True)
    decoders, scheme = library.decoders, "never"
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if settings.get("add_prefix_space") is not False:
        scheme = "always" if settings.get("legacy") else "first"
        decoding.append(decoders.Strip(" ", left=1))
    backend.pre_tokenizer = library.pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    backend.decoder = decoders.Sequence(decoding)
    return backend


def _gemma(stored: Any, settings: Settings) -> Any:
    library, unknown = _library(), str(settings["unk_token"])
    backend = _bpe(stored, fuse_unk=True, byte_fallback=True, unk_token=unknown)
    backend.normalizer = library.normalizers.Replace(" ", _SPACE)
    decoders = library.decoders
    backend.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return backend


def _unigram(stored: Any, *, unknown: int, adds_space: bool) -> Any:
    library, scheme = _library(), "always" if adds_space else "never"
    pieces = [tuple(piece) for piece in json.loads(stored.model.__getstate__())["vocab"]]
    backend = library.Tokenizer(library.models.Unigram(pieces, unknown, False))
    if table := next(steps(stored.normalizer, "Precompiled"), None):
        rules = base64.b64decode(table["precompiled_charsmap"])
        backend.normalizer = library.normalizers.Precompiled(rules)
    splits = library.pre_tokenizers
    backend.pre_tokenizer = splits.Sequence(
        [splits.WhitespaceSplit(), splits.Metaspace(_SPACE, scheme)]
    )
    backend.decoder = library.decoders.Metaspace(_SPACE, scheme)
    return backend


def _t5(stored: Any, settings: Settings) -> Any:
    return _unigram(stored, unknown=2, adds_space=True)


def _xlm_roberta(stored: Any, settings: Settings) -> Any:
    return _unigram(stored, unknown=3, adds_space=bool(settings.get("add_prefix_space", True)))


def _roles(**tokens: str | None) -> dict[str, Any]:
    return {f"{role}_token": token for role, token in tokens.items()}


_BYTE_LEVEL_FILES, _END = ("vocab.json", "merges.txt"), "<|endoftext|>"
_BERT = _roles(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_GPT2 = _roles(bos=_END, eos=_END, unk=_END, pad=None)
_QWEN2 = _GPT2 | _roles(bos=None, pad=_END)
_GPT_NEOX = _GPT2 | _roles(pad="<|padding|>")
_T5 = _roles(eos="</s>", unk="<unk>", pad="<pad>")
_ROBERTA = _T5 | _roles(bos="<s>", sep="</s>", cls="<s>", mask="<mask>")
_MPNET = _ROBERTA | _roles(unk="[UNK]")
_LLAMA = _roles(bos="<s>", eos="</s>", unk="<unk>") | {"padding_side": "left"}
_GEMMA = _LLAMA | _roles(bos="<bos>", eos="<eos>", pad="<pad>", mask="<mask>")

GENERIC = TokenizerClass("PreTrainedTokenizerFast")
BERT = TokenizerClass("BertTokenizer", "encoder", "WordPiece", ("vocab.txt",), _BERT, _bert)
MPNET = TokenizerClass("MPNetTokenizer", None, "WordPiece", ("vocab.txt",), _MPNET, _bert)
GPT2 = TokenizerClass("GPT2Tokenizer", "decoder", "BPE", _BYTE_LEVEL_FILES, _GPT2, _gpt2)
T5 = TokenizerClass("T5Tokenizer", "encoder-decoder", "Unigram", (), _T5, _t5)
ROBERTA = TokenizerClass("RobertaTokenizer", None, "BPE", _BYTE_LEVEL_FILES, _ROBERTA, _gpt2)
XLM_ROBERTA = TokenizerClass("XLMRobertaTokenizer", None, "Unigram", (), _ROBERTA, _xlm_roberta)
GPT_NEOX = TokenizerClass(
    "GPTNeoXTokenizer", "decoder", "BPE", _BYTE_LEVEL_FILES, _GPT_NEOX, _gpt_neox
)
QWEN2 = TokenizerClass("Qwen2Tokenizer", "decoder", "BPE", _BYTE_LEVEL_FILES, _QWEN2, _qwen2)
LLAMA = TokenizerClass("LlamaTokenizer", "decoder", "BPE", (), _LLAMA, _llama)
GEMMA = TokenizerClass("GemmaTokenizer", "decoder", "BPE", (), _GEMMA, _gemma)

_BY_NAME = {  # The keys lack the suffix Tokenizer or TokenizerFast.
    **dict.fromkeys(("PreTrained", "TokenizersBackend", "Bloom"), GENERIC),
    **dict.fromkeys(("Bert", "ConvBert", "DistilBert", "Electra", "MobileBert"), BERT),
    **dict.fromkeys(("LayoutLM", "SqueezeBert"), BERT),
    **dict.fromkeys(("Roberta", "Bart", "Longformer"), ROBERTA),
    **{"GPT2": GPT2, "T5": T5, "XLMRoberta": XLM_ROBERTA, "GPTNeoX": GPT_NEOX},
    **{"Qwen2": QWEN2, "Llama": LLAMA, "Gemma": GEMMA, "MPNet": MPNET},
}
_BY_MODEL_TYPE: dict[str | None, TokenizerClass] = {  # These serve where the folder names no class.
    None: GENERIC,
    **dict.fromkeys(("llama", "bloom", "falcon"), GENERIC),
    **dict.fromkeys(("bert", "distilbert", "electra", "megatron-bert", "mobilebert"), BERT),
    **dict.fromkeys(("codegen", "gpt2", "gpt_neo", "gptj", "opt", "phi", "starcoder2"), GPT2),
    **dict.fromkeys(("roberta", "bart", "longformer"), ROBERTA),
    **dict.fromkeys(("t5", "mt5"), T5),
    **dict.fromkeys(("qwen2_moe", "qwen3", "qwen3_moe"), QWEN2),
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), GEMMA),
    **{"xlm-roberta": XLM_ROBERTA, "mpnet": MPNET},
    **dict.fromkeys(("ernie", "layoutlm", "nomic_bert", "squeezebert"), BERT),
    **dict.fromkeys(("gpt_neox", "mamba", "mamba2", "mpt", "olmo", "olmoe", "rwkv"), GPT_NEOX),
}
_ALWAYS_GENERIC = """
    arctic aria bigbird_pegasus camembertv2-base canary chameleon chatlm cohere_asr deepseek_ocr
    deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 deepseek_vl deepseek_vl_hybrid
    deepseek_vl_v2 ernie4_5 ernie4_5_moe EvollaModel flex_olmo fuyu glm glm4 glm4_moe glm4_moe_lite
    glm4v glm4v_moe glm_image glmasr got_ocr2 gpt_bigcode granite granitemoe granitemoehybrid
    granitemoeshared h2ovl_chat hyperclovax hyperclovax_vlm internlm2 jamba janus kimi_k25
    kimi_linear kosmos-2 llava llava_next mimo_v2_flash minicpm3 minicpmv minicpmv4_6 minimax_m2
    ministral ministral3 mistral mistral3 mixtral modernbert molmo molmo2 nemotron nvfp4
    nystromformer olmo2 olmo3 olmo_hybrid opencua openvla paddleocr_vl pegasus_x persimmon phi3
    phi3_v phimoe pix2struct pixtral smolvlm stablelm step3_vl step3p5 umt5 vipllava
    vision-encoder-decoder voxtral voxtral_realtime xlm-roberta-xl
"""
_OVERRULING_MODEL_TYPES = dict.fromkeys(_ALWAYS_GENERIC.split(), GENERIC) | {"qwen2": QWEN2}
"""For these, transformers 5.17 disregards the class that the folder names."""


def choose_class(name: str | None, model_type: str | None) -> TokenizerClass | None:
    """Returns the class that AutoTokenizer picks, or None if jaxmp cannot tell what that does."""
    if model_type in _OVERRULING_MODEL_TYPES:
        return _OVERRULING_MODEL_TYPES[model_type]
    if name is None:
        return _BY_MODEL_TYPE.get(model_type)
    return _BY_NAME.get(name.removesuffix("Fast").removesuffix("Tokenizer"))
