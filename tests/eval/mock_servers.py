"""Other engines' servers on loopback, in the shapes that their documentation and sources give."""

import json
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

DRAFTS = 3  # of a step


class Answer(NamedTuple):
    """`accepted` has each step's drafts as these engines count them: before a stop or the limit cuts any."""

    token_ids: list[int]
    accepted: list[int]
    text: str = ""
    prompt_tokens: int = 5
    finish_reason: str = "length"


def histogram(answer, drafts):
    return [answer.accepted.count(count) for count in range(drafts + 1)]


def vllm(reply, choice, answer, drafts):
    choice["token_ids"] = answer.token_ids


def vllm_summary(reply, choice, answer, drafts):
    vllm(reply, choice, answer, drafts)
    own = {"num_spec_steps": len(answer.accepted), "num_accepted_draft_tokens": sum(answer.accepted)}
    own |= {"num_draft_tokens": drafts * len(answer.accepted), "acceptance_histogram": histogram(answer, drafts)}
    reply["metrics"] = {"speculative_decoding": own | {"num_spec_tokens": drafts} if answer.accepted else None}


def vllm_detailed(reply, choice, answer, drafts):
    vllm_summary(reply, choice, answer, drafts)
    if answer.accepted:
        reply["metrics"]["speculative_decoding"]["per_step_accepted"] = answer.accepted


def sglang_counters(reply, choice, answer, drafts):
    choice["matched_stop"] = None


def sglang(reply, choice, answer, drafts):
    choice["response_token_ids" if "message" in choice else "token_ids"] = answer.token_ids
    if steps := len(answer.accepted):
        own = {"spec_verify_ct": steps, "spec_num_correct_drafts": sum(answer.accepted)}
        own |= {"spec_num_proposed_drafts": drafts * steps, "spec_accept_length": len(answer.token_ids) / steps}
        reply["sglext"] = {"spec_tokens_details": own | {"spec_correct_drafts_histogram": histogram(answer, drafts)}}


def tensorrt_average(reply, choice, answer, drafts):
    choice["avg_decoded_tokens_per_iter"] = (
        len(answer.token_ids) / (1 + len(answer.accepted)) if answer.accepted else 1.0
    )


def tensorrt(reply, choice, answer, drafts):
    tensorrt_average(reply, choice, answer, drafts)
    if steps := len(answer.accepted):
        own = {"num_spec_steps": steps, "total_accepted_draft_tokens": sum(answer.accepted)}
        choice["speculative_decoding"] = own | {
            "total_draft_tokens": drafts * steps,
            "acceptance_histogram": histogram(answer, drafts),
        }


def llama_cpp(reply, choice, answer, drafts):
    reply["timings"] = {"predicted_n": len(answer.token_ids)}
    if answer.accepted:
        reply["timings"] |= {"draft_n": drafts * len(answer.accepted), "draft_n_accepted": sum(answer.accepted)}


OWNERS = {
    **dict.fromkeys((vllm, vllm_summary, vllm_detailed), "vllm"),
    **dict.fromkeys((sglang, sglang_counters), "sglang"),
    **dict.fromkeys((tensorrt, tensorrt_average), "tensorrt_llm"),
    llama_cpp: "llamacpp",
}


class Mock:
    """`answers` maps a prompt's last message to its `Answer`. `mishaps` are functions that each take one POST."""

    def __init__(self, shape, answers, drafts=DRAFTS):
        self.shape, self.answers, self.drafts, self.owner = shape, answers, drafts, OWNERS[shape]
        self.models, self.has_metrics = ["served"], True
        self.mishaps, self.bodies, self.paths, self.keys = [], [], [], set()
        self.counted, self.lock = Counter(), threading.Lock()

    def count(self, answer):
        with self.lock:
            self.counted.update(tokens=len(answer.token_ids), steps=len(answer.accepted), accepted=sum(answer.accepted))
            self.counted.update(position for count in answer.accepted for position in range(count))

    def reply(self, body):
        answer = self.answers[body["prompt"] if "prompt" in body else body["messages"][-1]["content"]]
        text = answer.text or " ".join(f"w{token}" for token in answer.token_ids)
        choice = {"index": 0, "finish_reason": answer.finish_reason}
        choice |= {"text": text} if "prompt" in body else {"message": {"role": "assistant", "content": text}}
        usage = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": len(answer.token_ids)}
        reply = {"choices": [choice], "usage": usage}
        self.shape(reply, choice, answer, self.drafts)
        self.count(answer)
        return reply

    def metrics(self):
        counted, prefix = self.counted, OWNERS[self.shape]
        samples = [("generation_tokens_total", "", counted["tokens"])]
        if prefix == "sglang":
            samples.append(("spec_verify_calls_total", "", counted["steps"]))
        else:
            samples += [
                ("spec_decode_num_drafts_total", "", counted["steps"]),
                ("spec_decode_num_drafts_created", "", 1.7e9),
                ("spec_decode_num_draft_tokens_total", "", self.drafts * counted["steps"]),
                ("spec_decode_num_accepted_tokens_total", "", counted["accepted"]),
                *(
                    ("spec_decode_num_accepted_tokens_per_pos_total", f',position="{n}"', counted[n])
                    for n in range(self.drafts)
                ),
            ]
        return "".join(
            f'# TYPE {prefix}:{name} counter\n{prefix}:{name}{{engine="{engine}"{labels}}} {float(share)}\n'
            for name, labels, value in samples
            for engine, share in enumerate((value // 2, value - value // 2))
        )


class Handler(BaseHTTPRequestHandler):
    def send(self, status, content, **headers):
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(data)

    def noted(self):
        mock = self.server.mock
        mock.paths.append(self.path)
        mock.keys.add(self.headers["Authorization"])
        return mock

    def do_GET(self):
        mock = self.noted()
        if self.path == "/v1/models":
            self.send(200, {"object": "list", "data": [{"id": name, "owned_by": mock.owner} for name in mock.models]})
        elif self.path == "/metrics" and mock.has_metrics:
            self.send(200, mock.metrics())
        else:
            self.send(404, {"detail": "Not Found"})

    def do_POST(self):
        mock, self.body = self.noted(), json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with mock.lock:
            mock.bodies.append(self.body)
            mishap = mock.mishaps.pop(0) if mock.mishaps else None
        if mishap:
            mishap(self)
        else:
            self.answer()

    def answer(self):
        self.send(200, self.server.mock.reply(self.body))

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(shape, answers, **options):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.mock = Mock(shape, answers, **options)
        server.mock.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server.mock
        finally:
            server.shutdown()
