"""Reads a SentencePiece `tokenizer.model`, which older Llama folders have and no tokenizer.json."""

from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from npu.config.config_file import ModelError, read_file

_SPACE = "\u2581"  # as SentencePiece spells it
_Piece = ModelProto.SentencePiece


class SentencePieceModel:
    """Raises ModelError for a file that cannot be used."""

    def __init__(self, file: Path) -> None:
        model = ModelProto()
        with suppress(DecodeError):
            model.ParseFromString(read_file(file))
        # The trainer's settings follow the pieces, so a file that is cut short lacks them.
        if model.trainer_spec.model_type != TrainerSpec.BPE:
            raise ModelError(
                f"{file} is not a SentencePiece BPE model; download it again, "
                "or put the model's tokenizer.json beside it"
            )
        self._pieces = model.pieces
        self.vocab: dict[str, int] = {each.piece: id for id, each in enumerate(model.pieces)}

    def tokenizer(self) -> Tokenizer:
        """As transformers' LlamaTokenizer builds it."""
        bpe = models.BPE(self.vocab, self._merges(), fuse_unk=True, byte_fallback=True)
        tokenizer = Tokenizer(bpe)
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps)
        whole = (_Piece.UNKNOWN, _Piece.CONTROL, _Piece.USER_DEFINED)
        tokenizer.add_tokens(
            [
                AddedToken(each.piece, normalized=False, special=each.type != _Piece.USER_DEFINED)
                for each in self._pieces
                if each.type in whole
            ]
        )
        return tokenizer

    def _merges(self) -> list[tuple[str, str]]:
        """Derives the merges.

        Any two pieces that make a third merge, in the order of the third's id.
        """
        vocab = self.vocab
        halves = ((piece[:cut], piece[cut:]) for piece in vocab for cut in range(1, len(piece)))
        return [(left, right) for left, right in halves if left in vocab and right in vocab]
