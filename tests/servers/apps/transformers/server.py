"""A text generator behind the standard library's HTTP server."""

import json
import secrets
from http.server import BaseHTTPRequestHandler, HTTPServer
from sys import argv

from transformers import AutoModelForCausalLM, AutoTokenizer

TOKEN = secrets.token_hex(16)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def complete(prompt):
    output = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=8)
    return tokenizer.decode(output[0])


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        prompt = self.rfile.read(int(self.headers["Content-Length"])).decode()
        answer = json.dumps({"text": complete(prompt), "token": TOKEN})
        self.send_response(200)
        self.end_headers()
        self.wfile.write(answer.encode())


complete("Warm up")
HTTPServer(("127.0.0.1", int(argv[1])), Handler).serve_forever()
