"""The patterns of string formats, where llguidance has none or allows what Python refuses."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from pagedllm.text.schemas.ranges import between, either, integers

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?"  # Python has no leap second
_OFFSET = f"(?:Z|[+-]{_MINUTE})"
# With more digits, a duration may overflow.
_HOURS = "T(?:#H(?:#M(?:#S)?)?|#M(?:#S)?|#S)"
_DURATION = f"P(?:(?:#Y(?:#M(?:#D)?)?|#M(?:#D)?|#D)(?:{_HOURS})?|{_HOURS}|#W)".replace("#", "[0-9]{1,6}")

_LABEL = "[a-zA-Z0-9]*(?:-[a-zA-Z0-9]+)*"  # after its first character; "xn--" would have to be Punycode
_IPV4 = rf"{integers(0, 255)}(?:\.{integers(0, 255)}){{3}}"
_HOST = rf"(?:(?:[a-zA-Z0-9]{_LABEL}\.)*[a-zA-Z]{_LABEL}|{_IPV4})"  # a last label that is a number makes an address
_PATH = "(?:[a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
_USER = "(?:[a-zA-Z0-9._-]+(?::[a-zA-Z0-9._-]+)?@)?"
_SCHEME = "(?:[a-eg-z][a-z0-9+]*|ftps?)"  # not "file", which takes no user or port
_URL = f"(?:{_SCHEME}://{_USER}{_HOST}(?::{integers(1, 65535)})?(?:[/?]{_PATH})?(?:#{_PATH})?|file:///{_PATH})"
# One that keeps its length when it is normalised: with a path, and with no default port, "'" or segment like "..".
_KEPT = "[a-zA-Z0-9._~!$&()*+,;=:@-]"
_SEGMENT = f"[a-zA-Z0-9_~-](?:{_KEPT}|%[0-9a-fA-F]{{2}})*"
_NORMAL_PATH = rf"/(?:{_SEGMENT}/)*(?:{_SEGMENT})?(?:\?(?:{_KEPT}|[/?]|%[0-9a-fA-F]{{2}})*)?(?:#{_PATH})?"
_NORMAL_URL = f"(?:{_SCHEME}://{_USER}{_HOST}(?::{integers(444, 65535)})?|file://){_NORMAL_PATH}"
# Validators refuse the reserved endings: arpa, invalid, local, localhost, onion and test.
_ENDING = "(?:[a-z]{2,3}|[b-hjkmnp-su-z][a-z]+|info|online|tech)"
_EMAIL = rf"[a-zA-Z0-9_+-]+(?:\.[a-zA-Z0-9_+-]+)*@(?:[a-z0-9]+(?:-[a-z0-9]+)*\.)+{_ENDING}"  # as it is normalised
_HEX = "[0-9a-fA-F]"

PATTERNS = {
    "date": _DATE,
    "time": _TIME + _OFFSET,
    "date-time": f"{_DATE}T{_TIME}{_OFFSET}",
    "local-time": _TIME,
    "local-date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "url": _URL,
    "normal-url": _NORMAL_URL,
    "email-address": _EMAIL,
    "ipv4": _IPV4,
    "uuid": "-".join(f"{_HEX}{{{length}}}" for length in (8, 4, 4, 4, 12)),
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)},
    "ascii": r"[\x00-\x7e]*",
    "trimmed": r"(?:\S(?:(?s:.)*\S)?)?",
}
ANY_TEXT = ("binary", "password", "path")

# The part of a datetime's ISO text that each format writes, and what follows it.
_CLOCKS = {
    "date": (slice(10), ""),
    "time": (slice(11, 19), "Z"),
    "date-time": (slice(19), "Z"),
    "local-time": (slice(11, 19), ""),
    "local-date-time": (slice(19), ""),
}


def bounds_pattern(schema: Mapping[str, Any]) -> str | None:
    """For `formatMinimum` and `formatMaximum`. Such a time is in whole seconds and one zone, so that texts compare."""
    kind, low, high = schema["format"], schema.get("formatMinimum"), schema.get("formatMaximum")
    if kind not in _CLOCKS or (low is None and high is None):
        return None
    part, zone = _CLOCKS[kind]
    first = datetime.min if low is None else _moment(kind, low, later=True)
    last = datetime.max if high is None else _moment(kind, high, later=False)
    return between(first.isoformat()[part], last.isoformat()[part]) + zone


def durations_pattern(low: int, high: int | None) -> str:
    """The durations from `low` to `high` seconds, each in one unit."""
    parts = []
    for form, unit in ("P{}D", 86_400), ("PT{}H", 3_600), ("PT{}M", 60), ("PT{}S", 1):
        least, most = -(-low // unit), 999_999 if high is None else min(high // unit, 999_999)
        if least <= most:
            parts.append(form.format(integers(least, most)))
    return either(parts)


def _moment(kind: str, bound: str, later: bool) -> datetime:
    if bound == "now":
        # On the hour, so that the grammar seldom changes; and far enough ahead to outlast the writing of the answer.
        hour = datetime.now(UTC if kind == "date-time" else None).replace(minute=0, second=0, microsecond=0)
        day = timedelta(days=kind == "date")
        return hour + timedelta(hours=2) + day if later else hour - timedelta(seconds=1) - day
    moment = datetime.fromisoformat(bound if "date" in kind else f"2000-01-02T{bound}")
    try:
        if moment.tzinfo:
            moment = moment.astimezone(UTC)
        return moment + timedelta(microseconds=999_999) if later else moment
    except OverflowError as error:
        raise ValueError(f"the bound {bound} is out of range") from error
