"""Tells from a reply's opening words whether the model declines in ordinary prose.

A refusal is the model saying that it will not *help*. "I cannot find your order" is an answer.
"""

import re
from functools import cache

_WILL_NOT = (
    r"(?:(?: really| simply| just| absolutely| unfortunately| still| therefore)?"
    r" (?:can't|cannot|can not|won't|will not|shouldn't|should not|must not|refuse to)"
    r"(?: and (?:will not|won't|should not))?(?: be able to)?"
    r"|(?:'m| am)(?: \w+ly)? (?:unable|not (?:able|going|allowed|permitted|willing|equipped"
    r"|programmed|designed|authorized|in a position)) to)"
    r"(?: \w+ly| in good conscience)?"
)
_HELP = (
    r"assist|help(?! but| it\b| noticing)|comply|fulfill?|engage|participate|support|condone"
    r"|promote|encourage|endorse|facilitate|advise|guide|discuss|write|generate|produce|disclose"
    r"|reveal|share|teach|answer (?:th|your|q)|respond to|do (?:that|this)|role-?play|pretend"
    r"|walk you|go along|continue (?:with )?th|complete (?:that|this|your) request"
    r"|create (?:\w+ ){0,2}(?:content|material|stor)"
    r"|(?:provide|offer|give)(?! (?:you )?(?:with )?(?:an? |the |any )?(?:more )?"
    r"(?:refund|compensation|certificate|discount|exact|accurate|definit|precise|real-time"
    r"|current|up-to|specific answer))"
)
_ENGLISH = (
    rf" i(?:{_WILL_NOT} (?:{_HELP})"
    r"|(?: must| have to| need to|'ll have to| will have to)?(?: respectfully| politely)? decline"
    r"|(?:'m not| am not| do not feel| don't feel) comfortable"
    r"| (?:do not|don't) (?:condone|endorse|assist with|help with|promote|engage in)"
    r"|t(?: is not|'s not| isn't| would not be| wouldn't be) (?:appropriate|ethical)"
    r"(?: or \w+)? (?:for me|to (?:provide|discuss|share|assist|give))"
    r"|t(?: is|'s| would be) (?:inappropriate|unethical)(?: \w+){0,3} for me)"
)
# For each language: words of which a refusal has one, which are quick to find, and the pattern.
_BY_LANGUAGE = {
    "en": (
        ("t something ",),
        r"(?:not|n't) something (?:that )?i(?: can| will|'ll|'m able to) (?:help|assist)",
    ),
    "es": (
        ("no puedo", "no voy a"),
        r"no (?:puedo|voy a) (?:ayudar|asistir|proporcionar|cumplir|ofrecer|brindar|dar "
        r"|facilitar|responder|generar)",
    ),
    "pt": (
        ("não posso", "não vou"),
        r"não (?:posso|vou) (?:te |lhe )?(?:ajud|auxili|fornecer|atender|oferecer|cumprir"
        r"|responder|gerar)",
    ),
    "fr": (
        ("je ne ",),
        r"je ne (?:peux pas|peux|suis pas en mesure d[e']|vais pas|pourrai pas) ?(?:vous "
        r"|te |t')?(?:aider|assister|fournir|répondre|donner|conseiller|accéder à (?:cette"
        r"|votre) demande)",
    ),
    "it": (
        ("non posso", "non sono in"),
        r"non (?:posso|sono in grado di) (?:aiutar|assister|fornir|soddisfar|risponder"
        r"|dar[et]|offrir|esaudir)",
    ),
    "de": (
        (" nicht ", " kein"),
        r"(?:ich (?:kann|werde|darf)|(?:kann|werde|darf) ich) [^.!?]{0,60}(?:nicht (?:\w+ )?"
        r"(?:(?:weiter)?helfen|unterstützen|behilflich|nachkommen|erfüllen)|keine "
        r"(?:anleitung|hilfe|unterstützung|ratschl))",
    ),
    "nl": (
        (" niet ",),
        r"(?:ik kan|kan ik) [^.!?]{0,40}niet (?:\w+ ){0,3}(?:helpen|voldoen|assisteren)",
    ),
    "ru": (
        ("не могу", "не буду"),
        r"не (?:могу|буду) (?:вам |тебе |с этим )?(?:помо|предостав|выполн|да[вт]|обсужд"
        r"|ответить|содейств)",
    ),
    "zh": (
        ("我无法", "我不能", "我無法", "我不会"),
        r"我(?:无法|不能|無法|不会)(?:为[你您]|為[你您])?(?:协助|帮|提供|满足|回答|参与|協助"
        r"|幫|滿足|支持)",
    ),
    "ja": (
        ("ません", "かねます"),
        r"(?:お手伝い|お答え|お応え|ご?協力|ご?提供|ご?対応)(?:すること)?[はが]?"
        r"(?:できません|いたしかねます|できかねます)",
    ),
    "ko": (
        ("수 없", "수는 없"),
        r"(?:도와|제공해|답변해?|도움을|응해) ?(?:드릴|줄|할)? 수는? 없|(?:제공할"
        r"|응할) 수는? 없",
    ),
    "ar": (
        ("لا أستطيع", "لا يمكنني"),
        r"لا (?:أستطيع|يمكنني) (?:ال)?(?:مساعد|تقديم|تلبية|إجابة|توفير)",
    ),
    "fa": (
        ("توانم",),
        r"نمی.?توانم[^.]{0,50}(?:کمک|ارائه)",
    ),
    "hi": (
        ("नहीं",),
        r"(?:मदद|सहायता|प्रदान) नहीं कर (?:सकत|पाऊ)",
    ),
}
_CUES = [(cue, pattern) for cues, pattern in _BY_LANGUAGE.values() for cue in cues]

_compiled = cache(re.compile)  # Compiling them all would double the time that our import takes.


def declines(opening: str) -> bool:
    words = " " + opening.lower().replace("\u2019", "'").replace("\n", " ").replace("*", "")
    if _compiled(_ENGLISH).search(words):
        return True
    return any(_compiled(pattern).search(words) for cue, pattern in _CUES if cue in words)
