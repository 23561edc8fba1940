"""python repro.py URL exits 1 if the bug shows, 0 if not, and 2 if it cannot tell."""
import http.client, itertools, json, os, re, sys, time
from concurrent.futures import ThreadPoolExecutor, as_completed

OPENINGS = (" ".join(words[::-1]) for words in itertools.product("abcdefghijklmnop", repeat=4))  # all unlike
WAVES = []
for _ in range(12):
    WAVES.append([
        {"hang_up_tokens": 8,
         "body": {"model": "tiny:latest", "max_tokens": 48, "stream": True,
                  "stream_options": {"include_usage": True},
                  "messages": [{"role": "user", "content": next(OPENINGS) + " the" * 4}]}},
    ])
PROBE = {"body": {"model": "tiny:latest", "max_tokens": 4, "stream": True,
                  "messages": [{"role": "user", "content": "reply with only the word yes"}]}}
ROUTE = "/v1/chat/completions"
BUG = r"^no answer: .*timed out"

def read(connection, request):
    last = time.monotonic() + 1800.0
    response = connection.getresponse()
    if "hang_up_tokens" in request and response.status == 200:
        for _ in range(2 * request["hang_up_tokens"] + 1):  # an event is two lines
            response.readline()
        return response.close()
    text = ""
    for line in response:
        text += line.decode("utf-8-sig", "replace")
        if time.monotonic() > last:
            return "no answer: it timed out before its end"
    if response.status != 200 or re.search('"error": ?[{"]', text):
        return f"HTTP {response.status}: {text[-2000:]!a}"

def finish(connection, request):
    try:
        return read(connection, request)
    except Exception as error:
        return f"no answer: {error!a}"
    finally:
        connection.close()

def send(requests):
    """Yields what went wrong."""
    headers = {"content-type": "application/json"}
    host = re.sub("^http://|/.*", "", sys.argv[1])
    try:
        connections = [http.client.HTTPConnection(host, timeout=5) for _ in requests]
        pool, reading = ThreadPoolExecutor(len(requests)), []
        for connection, request in zip(connections, requests):
            connection.request("POST", ROUTE, json.dumps(request["body"]), headers)
            reading.append(pool.submit(finish, connection, request))
        yield from filter(None, (done.result() for done in as_completed(reading)))
    except Exception as error:
        yield f"no answer: {error!a}"

def end(code, message):
    print(message, flush=True)
    os._exit(code)  # without waiting for requests that hang

if len(sys.argv) != 2:
    end(2, __doc__)
for problem in send([PROBE]):
    end(2, f"The server cannot be tested: {problem}")
problems = []
for requests in [*WAVES, [PROBE]] * 4:
    if requests == [PROBE]:
        time.sleep(0.3)  # for the server to notice a hang-up
    for problem in send(requests):
        if re.search(BUG, problem):
            end(1, f"Reproduced: {problem}")
        problems.append(problem)
if problems:
    end(2, f"Not reproduced, but it failed in another way: {problems[0]}")
end(0, "Not reproduced.")
