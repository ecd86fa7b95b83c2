"""Seeded English sentences of many lengths, as text and as phonemes.

Each phrase comes with its pronunciation in eSpeak's IPA, which piper's voices were trained on, so
speaking a sentence needs no phonemiser.
"""

import random
from collections.abc import Iterator
from typing import NamedTuple


class Phrase(NamedTuple):
    text: str
    phonemes: str


SUBJECTS = (
    Phrase("we", "wiː"),
    Phrase("nobody", "nˈoʊbɑːdi"),
    Phrase("the driver", "ðə dɹˈaɪvɚ"),
    Phrase("my sister", "maɪ sˈɪstɚ"),
    Phrase("the old gardener", "ðɪ ˈoʊld ɡˈɑːɹdənɚ"),
    Phrase("a tired engineer", "ɐ tˈaɪɚd ˌɛndʒɪnˈɪɹ"),
    Phrase("three of the students", "θɹˈiː əv ðə stˈuːdənts"),
    Phrase("the woman from the harbour office", "ðə wˈʊmən fɹʌm ðə hˈɑːɹbɚɹ ˈɑːfɪs"),
)
PREDICATES = (
    Phrase("waited", "wˈeɪɾᵻd"),
    Phrase("came home", "kˈeɪm hˈoʊm"),
    Phrase("missed the train", "mˈɪst ðə tɹˈeɪn"),
    Phrase("painted the fence", "pˈeɪntᵻd ðə fˈɛns"),
    Phrase("read the letter twice", "ɹˈɛd ðə lˈɛɾɚ twˈaɪs"),
    Phrase("bought fresh bread and cheese", "bˈɔːt fɹˈɛʃ bɹˈɛd ænd tʃˈiːz"),
    Phrase("repaired the broken thermometer", "ɹᵻpˈɛɹd ðə bɹˈoʊkən θɚmˈɑːmɪɾɚ"),
    Phrase("asked for a copy of the report", "ˈæskt fɚɹə kˈɑːpi əv ðə ɹᵻpˈɔːɹt"),
    Phrase("counted the boxes in the cellar", "kˈaʊntᵻd ðə bˈɑːksᵻz ɪn ðə sˈɛlɚ"),
)
ADVERBIALS = (
    Phrase("again", "ɐɡˈɛn"),
    Phrase("yesterday", "jˈɛstɚdˌeɪ"),
    Phrase("before dawn", "bᵻfˈoːɹ dˈɔːn"),
    Phrase("after the storm", "ˈæftɚ ðə stˈoːɹm"),
    Phrase("without a word", "wɪðˌaʊt ɐ wˈɜːd"),
    Phrase("on a cold morning in March", "ˌɔn ɐ kˈoʊld mˈɔːɹnɪŋ ɪn mˈɑːɹtʃ"),
)
CONJUNCTIONS = (
    Phrase("and", "ænd"),
    Phrase("but", "bˌʌt"),
    Phrase("so", "sˌoʊ"),
    Phrase("because", "bɪkˈʌz"),
    Phrase("while", "wˌaɪl"),
    Phrase("although", "ɔːlðˈoʊ"),
)


def sentences(max_clauses: int) -> Iterator[Phrase]:
    """An endless series in which no sentence comes twice."""
    rng, seen = random.Random(0), set()
    while True:
        sentence = _sentence(rng, rng.randint(1, max_clauses))
        if sentence not in seen:
            seen.add(sentence)
            yield sentence


def _sentence(rng: random.Random, clauses: int) -> Phrase:
    parts = [_clause(rng)]
    parts += [_join(" ", [rng.choice(CONJUNCTIONS), _clause(rng)]) for _ in range(clauses - 1)]
    text, phonemes = _join(", ", parts)
    return Phrase(f"{text[0].upper()}{text[1:]}.", f"{phonemes}.")


def _clause(rng: random.Random) -> Phrase:
    adverbials = rng.sample(ADVERBIALS, rng.randint(0, 1))
    return _join(" ", [rng.choice(SUBJECTS), rng.choice(PREDICATES), *adverbials])


def _join(separator: str, phrases: list[Phrase]) -> Phrase:
    return Phrase(*(separator.join(parts) for parts in zip(*phrases, strict=True)))
