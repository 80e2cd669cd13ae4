"""Pydantic's JSON schema of a type, with all that its validation demands besides."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from pagedllm.text.schemas import scalars
from pagedllm.text.schemas.late_limits import LATE, UnfitError, lowered
from pagedllm.text.schemas.ranges import either, escape
from pagedllm.text.schemas.tightening import UNENFORCED, Schema, add_pattern

# Types whose schema is only "a string" or "anything", by their core type or the name of their validator.
_OPAQUE = {
    "json": "Json",
    "is-subclass": "a class",
    "complex": "complex",
    "import_string": "an ImportString",
    "PaymentCardNumber.validate": "a PaymentCardNumber",
}
_SCALAR = {"type": ["string", "number", "boolean", "null"]}
_IN_CASE = {"to_lower": r"^\P{Changes_When_Lowercased}*$", "to_upper": r"^\P{Changes_When_Uppercased}*$"}
_UNHASHABLE = ("list", "set", "dict", "typed-dict", "deque", "ordered-dict", "counter")


class Generator(GenerateJsonSchema):
    """It writes formats rather than long patterns where it can, since the model may be shown the schema."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._settings: dict[str, Any] = {}  # the config of the class that is being written
        self._aliased = self.by_alias
        self._cores: dict[str, Any] = {}  # by their references

    def definitions_schema(self, schema: Any) -> Schema:
        self._cores |= {core["ref"]: core for core in schema["definitions"]}
        return super().definitions_schema(schema)

    def generate_inner(self, schema: Any) -> Schema:
        unfit = {}
        try:
            schema = lowered(schema, self._cores)
        except UnfitError as error:
            unfit[UNENFORCED] = str(error)
        outer = self._settings, self.by_alias
        self._settings = schema.get("config", self._settings)
        self.by_alias = self._aliased and self._settings.get("validate_by_alias", True)
        try:
            written = super().generate_inner(schema)
        finally:
            self._settings, self.by_alias = outer
        if unfit:
            return written | unfit
        function = schema.get("function")
        validator = getattr(function["function"], "__qualname__", "") if isinstance(function, dict) else ""
        if name := _OPAQUE.get(schema["type"]) or _OPAQUE.get(validator):
            return written | {UNENFORCED: name}
        if schema.get("custom_error_type") == "is_hashable":
            return written | _SCALAR
        if validator == "ByteSize._validate":
            return written | {"anyOf": [{"type": "integer", "minimum": 0}]}
        if validator == "EmailStr._validate":
            return written | {"format": "email-address", "maxLength": min(written.get("maxLength", 64), 64)}
        if self._needs_path(schema):
            return written | {UNENFORCED: "at its AliasPath"}
        return written

    def str_schema(self, schema: Any) -> Schema:
        names = ("min_length", "max_length", "strip_whitespace", "to_lower", "to_upper")
        schema = {name: self._settings[f"str_{name}"] for name in names if f"str_{name}" in self._settings} | schema
        written = super().str_schema(schema)
        # A late limit holds for the text that comes out, so write text that comes out as it went in.
        unchanged = [pattern for name, pattern in _IN_CASE.items() if schema.get(name) and LATE in schema]
        for pattern in (*schema.get(LATE, ()), *unchanged):
            add_pattern(written, pattern)
        if schema.get("strip_whitespace") and (schema.get("min_length") or "pattern" in written):
            written["format"] = "trimmed"
        return written

    def bytes_schema(self, schema: Any) -> Schema:
        written = super().bytes_schema(schema)
        if (encoding := self._settings.get("val_json_bytes", "utf8")) != "utf8":
            return written | {UNENFORCED: f"bytes in {encoding}"}
        return written | {"format": "ascii" if "max_length" in schema else "binary"}  # its length is in bytes

    def literal_schema(self, schema: Any) -> Schema:
        written = super().literal_schema(schema)
        if not all(isinstance(value, str | int | float | None) for value in schema["expected"]):
            written[UNENFORCED] = "a Literal of bytes, or of an Enum that is not also a str or an int"
        return written

    def float_schema(self, schema: Any) -> Schema:
        finite = not schema.get("allow_inf_nan", self._settings.get("allow_inf_nan", True))
        return scalars.float_schema(super().float_schema(schema), finite)

    def decimal_schema(self, schema: Any) -> Schema:
        return scalars.decimal_schema(schema)

    def date_schema(self, schema: Any) -> Schema:
        return scalars.clock_schema(schema)

    def time_schema(self, schema: Any) -> Schema:
        return scalars.clock_schema(schema)

    def datetime_schema(self, schema: Any) -> Schema:
        return scalars.clock_schema(schema)

    def timedelta_schema(self, schema: Any) -> Schema:
        return scalars.duration_schema(schema)

    def url_schema(self, schema: Any) -> Schema:
        written = super().url_schema(schema) | {"format": "normal-url" if LATE in schema else "url"}
        if schemes := schema.get("allowed_schemes"):
            written["pattern"] = f"^{either(map(escape, schemes))}:"
        return written

    def multi_host_url_schema(self, schema: Any) -> Schema:
        return self.url_schema(schema)

    def tuple_schema(self, schema: Any) -> Schema:
        """Pydantic lets a limit on the length replace the one that the items set."""
        written, items = super().tuple_schema(schema), len(schema["items_schema"])
        if "variadic_item_index" in schema:
            return written
        if not schema.get("min_length", 0) <= items <= schema.get("max_length", items):
            written[UNENFORCED] = f"a tuple of {items} items within its min_length and max_length"
        return written | {"minItems": items, "maxItems": items}

    def set_schema(self, schema: Any) -> Schema:
        written, items = super().set_schema(schema), schema.get("items_schema", {"type": "any"})
        if schema.get("min_length", 0) < 2:
            del written["uniqueItems"]  # validation drops the repeats
        if items["type"] == "any":
            written["items"] = dict(_SCALAR)
        elif items["type"] in _UNHASHABLE or items.get("cls", object).__hash__ is None:
            written[UNENFORCED] = "a set of items that cannot be hashed"
        return written

    def frozenset_schema(self, schema: Any) -> Schema:
        return self.set_schema(schema)

    def dict_schema(self, schema: Any) -> Schema:
        written = super().dict_schema(schema | {"keys_schema": {"type": "any"}})
        if schema.get("min_length", 0) > 1:
            written[UNENFORCED] = "a dict with a min_length above 1, as keys may repeat"
        if keys := self._keys(schema.get("keys_schema", {"type": "any"})):
            written["propertyNames"] = keys
        return written

    # Pydantic 2.14 has a kind of schema for each.
    ordered_dict_schema = frozendict_schema = counter_schema = dict_schema

    def _keys(self, core: Any) -> Schema:
        """A key is always a string in JSON, which Pydantic then converts."""
        if core["type"] == "int":
            return scalars.integer_key_schema(core)
        if core["type"] == "bool":
            return {"enum": ["true", "false"]}
        if core["type"] == "float" and not core.keys() & scalars.KEYWORDS.keys():
            return {"pattern": r"^-?[0-9]{1,15}(?:\.[0-9]+)?$"}
        written = self.generate_inner(core)
        if "$ref" in written:
            written = self.definitions.get(self.json_to_defs_refs[written["$ref"]], written)
        if written.get("type") == "integer" and "enum" in written and core["type"] != "literal":
            return {"enum": [str(value) for value in written["enum"]]}
        if written and written.get("type") != "string":
            return {UNENFORCED: "a dict with keys of this type, which Pydantic cannot always read from JSON"}
        return {keyword: value for keyword, value in written.items() if keyword not in ("type", "title")}

    def _needs_path(self, field: Any) -> bool:
        """Whether the field can be given only from within another value."""
        alias = field.get("validation_alias")
        if not isinstance(alias, list) or not self.by_alias or self._settings.get("validate_by_name"):
            return False
        return field["schema"]["type"] != "default" and not any(
            isinstance(path, list) and len(path) == 1 for path in alias
        )
