"""A FastAPI app whose lifespan builds a table. Replicas restore the table, and don't rebuild it.

snapfs serve primes tools/examples/primes.py:api --port 8000 --clean-env --env GREETING=hello
curl localhost:8000/primes/100000
"""

import os
from contextlib import asynccontextmanager
from math import isqrt

import numpy as np
from fastapi import FastAPI, HTTPException, Request

from snapfs import app

LIMIT = 50_000_000
replica = {}


@asynccontextmanager
async def lifespan(_):
    sieve = np.ones(LIMIT, dtype=bool)
    sieve[:2] = False
    for factor in range(2, isqrt(LIMIT) + 1):
        if sieve[factor]:
            sieve[factor * factor :: factor] = False
    yield {"primes": np.flatnonzero(sieve)}


api = FastAPI(lifespan=lifespan)


@app.after_restore
async def introduce():
    replica.update(id=app.replica_id(), greeting=os.environ.get("GREETING"))


@api.get("/primes/{rank}")
def prime(rank: int, request: Request):
    primes = request.state.primes
    if not 1 <= rank <= len(primes):
        raise HTTPException(404, f"rank must be from 1 to {len(primes)}")
    return {"prime": int(primes[rank - 1]), "replica": replica}
