"""Bad requests, limits, clients that leave, and who is answered."""

import asyncio
import contextlib
import json
import threading
from unittest import mock

import pytest

import tiny
from pagedllm import LLM, InvalidRequestError
from pagedllm.runner.runner import Runner
from pagedllm.text.job import Job
from serving import CHAT, HI, TEXT, Served, openai, served, server

SHORT = {"messages": HI, "max_tokens": 2, "temperature": 0}
ENDLESS = {"messages": HI, "ignore_eos": True}
SCOPE = {"type": "http", "method": "GET", "scheme": "http", "query_string": b"", "root_path": ""}
SCOPE |= {"headers": [(b"host", b"localhost")], "server": ("127.0.0.1", 80), "client": ("127.0.0.1", 9)}


@pytest.fixture(scope="module")
def llm():
    return LLM(tiny.model(max_position_embeddings=100_000), tiny.tokenizer())


@pytest.fixture(scope="module")
def api(llm):
    with served(llm, max_queue=8, max_body_bytes=3_000_000) as api:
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
    ({"n": 5}, "may take 4, half of the queue"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"logit_bias": {"999": 1}}, "logit_bias"),
    ({"stop_token_ids": [1] * 100_000}, "stop_token_ids"),
    ({"stop": ["a"] * 65}, "stop may"),
    ({"stop": "a" * 1001}, "stop may"),
    ({"bad_words": ["a" * 11] * 1000}, "bad_words may"),
    ({"best_of": 2}, "best_of"),
    ({"n": 4, "structured_outputs": {"regex": "a" * 1_000_000}}, "each of 4 answers"),
    ({"n": 4, "tools": [{"type": "function", "function": {"name": "a" * 1_000_000}}]}, "each of 4 answers"),
    ({"structured_outputs": {"choice": ["\ud800"]}}, "structured_outputs"),
    ({"chat_template_kwargs": {"role": "user"}}, "chat_template_kwargs.role"),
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
    assert "prompt 1 has" in body["error"]["message"]
    for fields, words in (
        ({"prompt": ["a"] * 4, "allowed_token_ids": [5] * 20_000}, "once for each prompt"),
        ({"prompt": "a" * 700_000, "echo": True, "n": 4}, "echo would repeat"),
    ):
        assert words in api.ask(TEXT, fields | {"stream": stream})[1]["error"]["message"]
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
    for depth in range(950, 1000):  # some of these are parsed, but are too deep to be written again
        assert api.ask(TEXT, b'{"prompt": "a", "stop": %b}' % (b"[" * depth + b"]" * depth))[0] == 400
    assert api.ask(CHAT, b"", {"Content-Length": "3000001"})[0] == 413
    assert api.ask(CHAT, iter([b" " * 1_000_001] * 3))[0] == 413
    assert api.ask(CHAT, b"[" * 2_000_001)[0] == 413
    assert "from 1 to 256 prompts" in api.ask(TEXT, {"prompt": ["a"] * 257})[1]["error"]["message"]
    assert [api.ask(path)[0] for path in (CHAT, "/v1/responses", "/docs", "/v1/models/other")] == [405, 404, 404, 404]
    with mock.patch("pagedllm.server.limits.BODY_SECONDS", 0.01):
        assert api.ask(CHAT, b"{", {"Content-Length": "2"})[0] == 408


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(api, stream):
    half = ENDLESS | {"n": 4, "stream": stream}
    with api.begin(CHAT, half), api.begin(CHAT, half):
        tiny.eventually(lambda: api.llm.stats().running == 8)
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


def test_a_stream_of_many_prompts_leaves_threads_for_others(llm):
    make, entered, go = Job.__init__, [], threading.Event()

    def slowly(job, setting, name, prompt, *more):
        if prompt.text == "slow":
            entered.append(job)
            assert go.wait(60)
        make(job, setting, name, prompt, *more)

    many = {"prompt": ["slow"] * 40, "stream": True, "max_tokens": 1}
    with served(llm) as api, mock.patch.object(Job, "__init__", slowly), api.begin(TEXT, many) as waiting:
        try:
            tiny.eventually(lambda: len(entered) >= 2)
            assert (api.ask(CHAT, SHORT)[0], len(entered)) == (200, 2)
        finally:
            go.set()
        assert waiting.getresponse().read().count(b'"finish_reason":"') == 40


def test_a_client_that_stops_reading_is_cancelled(llm):
    inbox = [{"type": "http.request", "body": json.dumps(ENDLESS | {"stream": True}).encode()}]
    never = asyncio.Event().wait

    async def receive():
        return inbox.pop() if inbox else await never()

    async def send(message):
        if message["type"] == "http.response.body":
            await never()
        assert message["status"] == 200

    with mock.patch("pagedllm.server.limits.READING_SECONDS", 0.01):
        asyncio.run(asyncio.wait_for(server.app(llm)(SCOPE | {"method": "POST", "path": CHAT}, receive, send), 30))
    tiny.eventually(lambda: not tiny.engine_threads())


def test_answers_that_a_shutdown_cuts_off_get_an_error(llm, caplog):
    with contextlib.ExitStack() as connections:
        with mock.patch("pagedllm.server.listening._GRACE_SECONDS", 0.01), served(llm) as api:
            whole, stream = (connections.enter_context(api.begin(CHAT, ENDLESS | {"stream": s})) for s in (False, True))
            events = stream.getresponse()
            tiny.eventually(lambda: llm.stats().running == 2)
        assert whole.getresponse().status == 503
        assert b"The server is shutting down." in events.read().split(b"\n\n")[-2]
    assert "Traceback" not in caplog.text
    tiny.eventually(lambda: not tiny.engine_threads())


def test_an_answer_that_closing_the_model_cuts_off_is_no_fault_of_the_server(caplog):
    llm = LLM(tiny.model(max_position_embeddings=10**6), tiny.tokenizer())
    with served(llm) as api, api.begin(CHAT, ENDLESS) as connection:
        tiny.eventually(lambda: llm.stats().running == 1)
        llm.close()
        assert connection.getresponse().status == 503
    assert "Traceback" not in caplog.text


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

    asyncio.run(app(SCOPE | {"path": path} | scope, asyncio.Event().wait, send))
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
    assert status_of(keyless, "/v1/models") == status_of(keyed, "/health", method="HEAD") == 200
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
        assert api.ask(CHAT, SHORT, {"Authorization": "Bearer sesame"})[0] == 503


def test_a_bad_setting_is_refused_when_the_app_is_made(llm, tmp_path):
    for settings, words in (
        ({"api_key": ""}, "API key"),
        ({"max_queue": 0}, "max_queue"),
        ({"adapters": {"model": tmp_path}}, "another than the model's"),
        ({"adapters": {"sql": tmp_path / "none"}}, "no such folder"),
    ):
        with pytest.raises(InvalidRequestError, match=words):
            server.app(llm, **settings)
