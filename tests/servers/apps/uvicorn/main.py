"""A FastAPI app for uvicorn's own command."""

import asyncio
import secrets

from fastapi import FastAPI

TOKEN = secrets.token_hex(16)
app = FastAPI()


@app.get("/square/{number}")
def square(number: int):  # FastAPI runs this on a thread, which then has to wake the event loop.
    return {"square": number * number, "token": TOKEN}


@app.get("/loop")
async def loop():
    await asyncio.sleep(0.001)
    return type(asyncio.get_running_loop()).__module__
