"""Defines a pattern for each `format` that is enforced. Any other format is an annotation."""

_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_FRACTION = r"(\.\d{1,24})?"
_TIME = rf"({_CLOCK}:[0-5]\d{_FRACTION}([Zz]|[+-]{_CLOCK})|23:59:60{_FRACTION}([Zz]|[+-]00:00))"
# A duration may skip a unit and have a fraction of a second, as in ISO 8601 and in pydantic.
_COUNT = r"\d{1,24}"
_HOURS = f"T(?=.)({_COUNT}H)?({_COUNT}M)?({_COUNT}{_FRACTION}S)?"
_YEARS = f"({_COUNT}Y)?({_COUNT}M)?({_COUNT}D)?"

_HEX = "[0-9a-fA-F]"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _ipv6() -> str:
    """Returns the pattern of an IPv6 address, including the `::` and the IPv4-suffix forms."""
    forms = [f"({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})"]
    for before in range(8):
        after = [f"({_GROUP}:){{0,{6 - before}}}{_GROUP}"] * (before < 7)
        after += [f"({_GROUP}:){{0,{5 - before}}}{_IPV4}"] * (before < 6)
        forms.append((f"({_GROUP}:){{{before}}}" if before else ":") + f":({'|'.join(after)})?")
    return f"({'|'.join(forms)})"


_IPV6 = _ipv6()
_NOT_ASCII = r"\x80-\u{10ffff}"
# These are the letters that RFC 3987 adds to a URI's.
_IRI_LETTERS = r"\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\u{10000}-\u{1fffd}\u{20000}-\u{2fffd}"


def _host(letters: str = "") -> str:
    label = f"[A-Za-z0-9{letters}]([A-Za-z0-9{letters}-]{{0,61}}[A-Za-z0-9{letters}])?"
    return rf"{label}(\.{label})*"


def _email(letters: str = "") -> str:
    atom = rf"[\w!#$%&'*+/=?^`{{|}}~{letters}-]+"
    quoted = rf'"([ !#-\[\]-~{letters}]|\\[ -~])*"'
    return rf"({atom}(\.{atom})*|{quoted})@({_host(letters)}|\[({_IPV4}|IPv6:{_IPV6})\])"


def _uri(letters: str = "", *, relative: bool = False) -> str:
    """Follows the grammar of RFC 3986."""

    def unit(signs: str = "") -> str:
        return rf"([\w.~!$&'()*+,;={signs}{letters}-]|%{_HEX}{{2}})"

    scheme, path = "[A-Za-z][A-Za-z0-9+.-]*:", f"(/{unit(':@/')}*)?"
    authority = rf"//({unit(':')}*@)?({unit()}*|\[{_IPV6}\])(:\d*)?{path}"
    ending = rf"(\?{unit(':@/?')}*)?(#{unit(':@/?')}*)?"
    rooted = f"{authority}|/({unit(':@')}+{path})?|"
    if relative:
        return f"(({scheme})?({rooted})|({scheme}{unit(':@')}+|{unit('@')}+){path}){ending}"
    return f"{scheme}({rooted}|{unit(':@')}+{path}){ending}"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_POINTER = r"(/([^~/]|~[01])*)*"
_NAME = rf"(\w|%{_HEX}{{2}})+"
_VARIABLE = rf"{_NAME}(\.{_NAME})*(:[1-9]\d{{0,3}}|\*)?"
_EXPRESSION = rf"\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}}"

_BODIES = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P(?=.)({_YEARS}({_HOURS})?|{_COUNT}W)",
    "email": _email(),
    "idn-email": _email(_NOT_ASCII),
    "hostname": _host(),
    "idn-hostname": _host(_NOT_ASCII),
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _uri(),
    "iri": _uri(_IRI_LETTERS),
    "uri-reference": _uri(relative=True),
    "iri-reference": _uri(_IRI_LETTERS, relative=True),
    "uri-template": rf"([\w.~!$&()*+,;=:@/?#\[\]{_IRI_LETTERS}-]|%{_HEX}{{2}}|{_EXPRESSION})*",
    "uuid": _uuid(_HEX, _HEX),
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d{{0,23}})(#|{_POINTER})",
    "regex": "[^]*",
    # pydantic writes the rest.
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in (1, 3, 4, 5, 6, 7, 8)},
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
}
FORMATS = {name: f"^({body})$" for name, body in _BODIES.items()}
# The patterns of these formats also match some invalid values, which only the check finds.
INEXACT_FORMATS = frozenset(["hostname", "idn-hostname", "idn-email", "regex"])
