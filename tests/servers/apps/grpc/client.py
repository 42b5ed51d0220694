"""Print the server's answers as one JSON array. The arguments are its host and some texts."""

import json
import sys

import grpc

host, *texts = sys.argv[1:]
with grpc.insecure_channel(f"{host}:50051", [("grpc.enable_http_proxy", 0)]) as channel:
    embed = channel.unary_unary("/Model/Embed")
    print(json.dumps([json.loads(embed(text.encode())) for text in texts]))
