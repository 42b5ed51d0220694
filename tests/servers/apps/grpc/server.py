"""Sentence embeddings from onnxruntime, over gRPC. The messages are plain text and JSON."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy
import onnxruntime
from tokenizers import Tokenizer

TOKEN = secrets.token_hex(16)
tokenizer = Tokenizer.from_file("tokenizer.json")
session = onnxruntime.InferenceSession("model.onnx")


def embed(request, context):
    tokens = tokenizer.encode(request.decode())
    inputs = {
        "input_ids": [tokens.ids],
        "attention_mask": [tokens.attention_mask],
        "token_type_ids": [tokens.type_ids],
    }
    states = session.run(None, {name: numpy.array(rows) for name, rows in inputs.items()})[0][0]
    vector = states[: sum(tokens.attention_mask)].mean(axis=0)
    vector /= numpy.linalg.norm(vector)
    return json.dumps({"vector": vector.tolist(), "token": TOKEN}).encode()


embed(b"Warm up.", None)
methods = {"Embed": grpc.unary_unary_rpc_method_handler(embed)}
server = grpc.server(ThreadPoolExecutor(), [grpc.method_handlers_generic_handler("Model", methods)])
server.add_insecure_port("[::]:50051")
server.start()
server.wait_for_termination()
