"""Whether two models' token ids mean the same."""

from nopal.errors import InputError
from nopal.text.tokenizer import Tokenizer


def check_same_vocabulary(
    ours: Tokenizer, theirs: Tokenizer, names: tuple[str, str], so: str, *, padded: bool = False
) -> None:
    """With `padded`, one may end in tokens that the other lacks, if they stand for no text."""
    shorter, longer = sorted((ours, theirs), key=lambda tokenizer: tokenizer.vocab_size)
    extra = range(shorter.vocab_size, longer.vocab_size)
    if extra and not (padded and not any(map(longer.piece, extra))):
        difference = f"{ours.vocab_size} and {theirs.vocab_size} tokens"
    else:
        # By piece, since converters spell unused and control tokens in different ways.
        ids = (id for id in range(shorter.vocab_size) if ours.token(id) != theirs.token(id))
        pieces = ((id, ours.piece(id), theirs.piece(id)) for id in ids)
        id = next((id for id, a, b in pieces if a and b and a != b), None)
        if id is None:
            return
        difference = f"token {id} is {ours.token(id)!r} and {theirs.token(id)!r}"
    raise InputError(
        f"{names[0]} and {names[1]} have different vocabularies ({difference}), so {so}"
    )
