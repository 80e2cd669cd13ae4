"""Bad requests, limits, clients that leave, and who is answered."""

import asyncio
import threading
from unittest import mock

import pytest

import tiny
from pagedllm import LLM, InvalidRequestError
from pagedllm.runner.runner import Runner
from serving import CHAT, HI, TEXT, Served, openai, served, server

SHORT = {"messages": HI, "max_tokens": 2, "temperature": 0}
ENDLESS = {"messages": HI, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm():
    return LLM(tiny.model(max_position_embeddings=100_000), tiny.tokenizer())


@pytest.fixture(scope="module")
def api(llm):
    with served(llm, max_queue=4, max_body_bytes=3_000_000) as api:
        yield api


def user(part):
    return [{"role": "user", "content": [part]}]


REFUSED = [
    ({"temprature": 0}, "temprature"),
    ({"temperature": "hot"}, "temperature"),
    ({"temperature": 10**400}, "temperature"),
    ({"temperature": 1e308}, "temperature"),
    ({"repetition_penalty": 1e308}, "repetition_penalty"),
    ({"bad_words": ["\ud800"]}, "bad_words"),
    ({"max_completion_tokens": 3}, "max_completion_tokens"),
    ({"n": 129}, "n must"),
    ({"n": 5}, "the queue holds 4"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"logit_bias": {"999": 1}}, "logit_bias"),
    ({"stop_token_ids": [1] * 100_000}, "stop_token_ids"),
    ({"reasoning_effort": "high"}, "reasoning_effort"),
    ({"stream_options": {"usage": True}}, "stream_options.usage"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"uniqueItems": True}}}}, "uniqueItems"),
    ({"structured_outputs": {"json": {"$ref": "schema.json"}}}, "schema.json"),
    ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice.type"),
    ({"messages": []}, "messages"),
    ({"messages": ["Hi"]}, "messages[0]"),
    ({"messages": [{"role": "narrator", "content": "Hi"}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": "Hi", "images": ["a.png"]}]}, "messages[0].images"),
    ({"messages": user({"type": "input_audio"})}, "messages[0].content[0].type"),
    ({"messages": user({"type": "image_url", "image_url": {"url": "data:,", "detail": "low"}})}, "detail"),
    ({"messages": user({"type": "text", "text": "\ud800"})}, "prompt 0"),
    ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs.chat_template"),
    ({"chat_template_kwargs": {"messages": "Hi"}}, "chat_template_kwargs.messages"),
    ({"chat_template_kwargs": {"tone": "dry"}}, "chat_template_kwargs.tone"),
    ({"chat_template_kwargs": {"mood": ["a"]}}, "chat_template_kwargs.mood"),
    ({"lora_request": {"lora_path": "."}}, "lora_request"),
    ({"trust_control_tokens": True}, "trust_control_tokens"),
    ({"mm_processor_kwargs": {}}, "mm_processor_kwargs"),
]


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_field_is_an_http_error_that_names_it(api, stream):
    steps = api.llm.stats().steps
    for fields, name in REFUSED:
        status, body = api.ask(CHAT, SHORT | fields | {"stream": stream})
        assert (status, body["error"]["type"]) == (400, "invalid_request_error"), name
        assert name in body["error"]["message"]
        openai.types.ErrorObject.model_validate(body["error"])
    assert api.llm.stats().steps == steps
    status, body = api.ask(TEXT, {"prompt": ["fine", [5] * 100_000], "stream": stream})
    assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
    tiny.eventually(lambda: not tiny.engine_threads())


def test_each_of_openais_fields_is_known_and_takes_no_nonsense_in_silence(api):
    chat, text = openai.types.chat.completion_create_params, openai.types.completion_create_params
    accepted = set()
    for path, fields, params in (CHAT, SHORT, chat), (TEXT, {"prompt": "Hi", "max_tokens": 1}, text):
        for name in params.CompletionCreateParamsStreaming.__annotations__:
            status, body = api.ask(path, fields | {name: [[0.5]]})
            if status == 200:
                accepted.add(name)
            else:
                assert status == 400, name
                assert name in body["error"]["message"]
                assert "not a field" not in body["error"]["message"]
    labels = {"user", "safety_identifier", "metadata", "service_tier", "prediction"}
    assert {name for name in accepted if not name.startswith("prompt_cache")} == labels


def test_bodies_and_paths_that_make_no_sense_get_openais_errors(api):
    for body in b"", b"[]", b"{", b"\xff", b'{"n": NaN}', b'{"n": 1, "n": 2}', b"[" * 100_000:
        assert api.ask(CHAT, body)[0] == 400, body[:20]
    assert api.ask(CHAT, b"", {"Content-Length": "3000001"})[0] == 413
    assert api.ask(CHAT, iter([b" " * 1_000_001] * 3))[0] == 413
    assert api.ask(CHAT, b"[" * 2_000_001)[0] == 413
    assert "from 1 to 256 prompts" in api.ask(TEXT, {"prompt": ["a"] * 257})[1]["error"]["message"]
    assert [api.ask(path)[0] for path in (CHAT, "/v1/responses", "/docs", "/v1/models/other")] == [405, 404, 404, 404]
    with mock.patch("pagedllm.server.limits.BODY_SECONDS", 0.01):
        assert api.ask(CHAT, b"{", {"Content-Length": "2"})[0] == 408


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(api, stream):
    with api.begin(CHAT, ENDLESS | {"n": 4, "stream": stream}):
        tiny.eventually(lambda: api.llm.stats().running == 4)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            api.chat()
        assert api.ask("/health")[0] == 200
    tiny.eventually(lambda: not tiny.engine_threads())
    assert api.llm.stats().pages_in_use == 0
    assert [api.ask(CHAT, SHORT | {"n": 4, "stream": stream})[0] for _ in range(5)] == [200] * 5


def test_a_failure_is_logged_and_tells_the_client_nothing(api, caplog):
    failing = mock.patch.object(Runner, "run", side_effect=RuntimeError("in /secret/place"))
    chunks = api.chat(max_tokens=None, stream=True, extra_body={"ignore_eos": True})
    with failing:
        with pytest.raises(openai.APIError, match=r"^The server could not answer. Its log says why.$"):
            list(chunks)
        for stream in False, True:
            status, body = api.ask(CHAT, SHORT | {"stream": stream})
            assert (status, "secret" in str(body)) == (500, False)
    assert "/secret/place" in caplog.text
    assert api.ask(CHAT, SHORT)[0] == 200


def test_others_are_answered_while_one_prompt_is_being_prepared(api):
    tokenizer, entered, go = api.llm.get_tokenizer(), threading.Event(), threading.Event()
    apply = tokenizer.apply_chat_template

    def slowly(*arguments, **more):
        entered.set()
        assert go.wait(60)
        return apply(*arguments, **more)

    with mock.patch.object(tokenizer, "apply_chat_template", slowly), api.begin(CHAT, SHORT) as waiting:
        assert entered.wait(30)
        assert api.ask(TEXT, {"prompt": "Hi"})[0] == 200
        go.set()
        assert waiting.getresponse().status == 200


def test_without_a_key_no_other_site_is_answered(api):
    port = api.address.rpartition(":")[2]
    for headers in {}, {"Host": f"localhost:{port}"}, {"Host": "[::1]"}, {"Origin": f"http://{api.address}"}:
        assert api.ask(CHAT, SHORT, headers)[0] == 200
    for headers in (
        *({"Host": host} for host in ("site.test", f"localhost.site.test:{port}", "127.0.0.1@site.test", "")),
        *({"Origin": origin} for origin in ("https://site.test", "null", "http://127.0.0.1:1")),
        {"Sec-Fetch-Site": "cross-site"},
        {"X-Forwarded-For": "127.0.0.1"},
    ):
        statuses = [
            api.ask(CHAT, SHORT, headers)[0],
            *(api.ask(path, None, headers)[0] for path in ("/metrics", "/health")),
        ]
        assert statuses == [403] * 3, headers


def status_of(app, path, **scope):
    """With no socket: the app is only told where the request came from."""
    sent = []

    async def send(message):
        sent.append(message)

    usual = {"type": "http", "method": "GET", "scheme": "http", "query_string": b"", "root_path": "", "path": path}
    local = {"headers": [(b"host", b"localhost")], "server": ("127.0.0.1", 80), "client": ("127.0.0.1", 9)}
    asyncio.run(app(usual | local | scope, asyncio.Event().wait, send))
    return sent[0]["status"]


@pytest.mark.parametrize("way", ["alone", "mount", "include_router"])
def test_another_address_needs_a_key_however_the_app_is_run(llm, way):
    def built(**settings):
        inner, outer = server.app(llm, **settings), pytest.importorskip("fastapi").FastAPI()
        if way == "mount":
            outer.mount("/", inner)
        elif way == "include_router":
            outer.include_router(inner.router)
        return inner if way == "alone" else outer

    keyless, keyed, far = built(), built(api_key="k"), ("192.0.2.1", 80)
    assert status_of(keyless, "/v1/models") == 200
    assert status_of(keyless, "/v1/models", server=("socket", None), client=None) == 200
    for scope in {"server": far}, {"client": far}, {"server": None}, {"headers": [(b"host", b"site.test")]}:
        assert status_of(keyless, "/v1/models", **scope) == 403
    assert status_of(keyed, "/v1/models") == 401
    assert status_of(keyed, "/v1/models", server=far, client=far, headers=[(b"authorization", b"Bearer k")]) == 200


def test_a_key_guards_all_but_health(monkeypatch):
    monkeypatch.setenv("PAGEDLLM_API_KEY", "sesame")
    llm = LLM(tiny.model(), tiny.tokenizer())
    with server.background(server.app(llm)) as url:
        api = Served(url, llm, "sesame")
        for given in None, "Bearer sesam", "Bearer sesame2", "Basic sesame", "sesame", "Bearer \xe9":
            headers = {"Authorization": given} if given else {}
            asked = [(CHAT, SHORT), (TEXT, {"prompt": "Hi"}), ("/v1/models", None), ("/metrics", None), ("/a", None)]
            assert [api.ask(*each, headers)[0] for each in asked] == [401] * 5
        api.chat(max_tokens=3)
        metrics = api.ask("/metrics", None, {"Authorization": "Bearer sesame"})[1]
        assert 'pagedllm_generated_tokens_total{model="model"} 3.0' in metrics
        assert api.ask("/health") == (200, {"status": "ok"})
        llm.close()
        assert api.ask("/health")[0] == 503


def test_a_bad_setting_is_refused_when_the_app_is_made(llm, tmp_path):
    for settings, words in (
        ({"api_key": ""}, "API key"),
        ({"max_queue": 0}, "max_queue"),
        ({"adapters": {"model": tmp_path}}, "another than the model's"),
        ({"adapters": {"sql": tmp_path / "none"}}, "no such folder"),
    ):
        with pytest.raises(InvalidRequestError, match=words):
            server.app(llm, **settings)
