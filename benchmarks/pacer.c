/* A chat server with known timing, so cheap that the client is what gets measured.
 *
 *   pacer PORT TTFT_MS GAP_MS LIFETIME_S FAIL_EVERY
 *
 * It binds 127.0.0.1 and streams max_tokens tokens, one write each. On SIGTERM or after its
 * lifetime it prints its own view as JSON. TTFT counts from the kernel's receive timestamp, so
 * time that a request spent waiting for this server is part of the truth, not the client's error.
 * Requests for fewer than MEASURED tokens are warm-up, and are left out. Unless FAIL_EVERY is 0,
 * one request in that many, after the first hundred, gets an error with a new id. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { FDS = 1 << 15, RING = 1 << 17, SAMPLES = 1 << 21, MEASURED = 17 };

/* Every answer is the same run of these, in no pattern: one repeated token would be taken for garbage. */
static const char *words[] = {
    "one", "day", "my", "old", "friend", "came", "home", "and", "told", "us", "how", "he", "had", "seen", "far", "more",
    "than", "we", "ever", "did", "on", "long", "road", "through", "the", "hills", "where", "small", "towns", "keep",
    "their", "doors", "open", "all", "night", "so", "that", "any", "tired", "man", "can", "sit", "by", "warm", "fires"};
enum { WORDS = sizeof words / sizeof *words };

struct stream { char *in; size_t have; int tokens, sent; unsigned epoch, context; double arrived; };
struct due { int fd; unsigned epoch; double at; };
/* Every wait in one queue is equally long, so a ring keeps them in order. */
struct queue { struct due slots[RING]; unsigned head, tail; };

static struct stream streams[FDS];
static struct queue firsts, laters;
static struct { double arrived, ttft, ended; } samples[SAMPLES];
static int sampled, requests, fail_every;
static double ttfts[FDS], ttft_ms, gap_ms, first_request;
static volatile sig_atomic_t stopping;

static void stop(int number) { stopping = number; }
static double ms(struct timespec t) { return t.tv_sec * 1e3 + t.tv_nsec / 1e6; }
static double now(void) { struct timespec t; clock_gettime(CLOCK_REALTIME, &t); return ms(t); }
static void later(struct queue *q, int fd, double at) { q->slots[q->tail++ % RING] = (struct due){fd, streams[fd].epoch, at}; }
static void put(int fd, const char *text, size_t size) { if (send(fd, text, size, MSG_NOSIGNAL) < 0) streams[fd].epoch++; }

static int event(char *out, const char *rest) {
    char line[512];
    int size = sprintf(line, "data: {\"id\":\"chatcmpl-5f0c1d7e9a3b4c2d8e6f0a1b2c3d4e5f\",\"object\":\"chat.completion.chunk\","
                             "\"created\":1700000000,\"model\":\"m\",\"choices\":%s}\n\n", rest);
    return sprintf(out, "%x\r\n%s\r\n", size, line);
}

static int word_event(char *out, const char *word, const char *finish) {
    char choices[256];
    sprintf(choices, "[{\"index\":0,\"delta\":{\"content\":\" %s\"},\"logprobs\":null,\"finish_reason\":%s}]", word, finish);
    return event(out, choices);
}

static void token(int fd, double due) {
    static char plain[WORDS][512];
    static int plain_size[WORDS];
    struct stream *s = &streams[fd];
    s->context = s->context * 1664525 + 1013904223;
    int w = (s->context >> 16) % WORDS;
    if (!plain_size[w]) plain_size[w] = word_event(plain[w], words[w], "null");
    if (!s->sent++) ttfts[fd] = now() - s->arrived;
    if (s->sent < s->tokens) { put(fd, plain[w], plain_size[w]); later(&laters, fd, due + gap_ms); return; }
    char end[2048], usage[256];
    int size = word_event(end, words[w], "\"length\"");
    sprintf(usage, "[],\"usage\":{\"prompt_tokens\":128,\"completion_tokens\":%d,\"total_tokens\":%d}", s->tokens, s->tokens + 128);
    size += event(end + size, usage);
    size += sprintf(end + size, "e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n");
    put(fd, end, size);
    if (s->tokens >= MEASURED && sampled < SAMPLES)
        samples[sampled].arrived = s->arrived, samples[sampled].ttft = ttfts[fd], samples[sampled++].ended = now();
}

static void answer(int fd, const char *body, double arrived) {
    struct stream *s = &streams[fd];
    char reply[512];
    int generates = !strncmp(s->in, "POST /v1/chat/completions", 25);
    if (generates && !requests++) first_request = arrived;
    if (generates && fail_every && requests > 100 && requests % fail_every == 0) {
        char error[128];
        int size = sprintf(error, "{\"error\":\"request req-%08lx%08x ran out of memory\"}", random(), requests);
        put(fd, reply, sprintf(reply, "HTTP/1.1 500 Error\r\nContent-Length: %d\r\n\r\n%s", size, error));
    } else if (generates) {
        const char *limit = strstr(body, "\"max_completion_tokens\":") ?: strstr(body, "\"max_tokens\":");
        s->tokens = limit ? atoi(strchr(limit, ':') + 1) : 16, s->sent = 0, s->context = 0, s->arrived = arrived;
        put(fd, reply, sprintf(reply, "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"));
        later(&firsts, fd, arrived + ttft_ms);
    } else {
        int known = !strncmp(s->in, "GET /v1/models", 14) || !strncmp(s->in, "GET /health", 11);
        const char *page = known ? "{\"object\":\"list\",\"data\":[{\"id\":\"m\",\"max_model_len\":262144}]}" : "{}";
        put(fd, reply, sprintf(reply, "HTTP/1.1 %s\r\nContent-Type: application/json\r\nContent-Length: %zu\r\n\r\n%s",
                               known ? "200 OK" : "404 Not Found", strlen(page), page));
    }
}

static void receive(int fd) {
    static char data[1 << 18], control[256];
    struct stream *s = &streams[fd];
    struct iovec into = {data, sizeof data};
    struct msghdr message = {.msg_iov = &into, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    ssize_t got = recvmsg(fd, &message, 0);
    if (got > 0) {
        s->in = realloc(s->in, s->have + got + 1);
        memcpy(s->in + s->have, data, got);
        s->in[s->have += got] = 0;
        char *body = strstr(s->in, "\r\n\r\n");
        char *length = body ? strcasestr(strndupa(s->in, body - s->in), "content-length:") : NULL;
        if (!body || s->in + s->have - (body + 4) < (length ? atol(length + 15) : 0)) return;
        struct cmsghdr *stamp = CMSG_FIRSTHDR(&message);
        answer(fd, body, stamp && stamp->cmsg_type == SCM_TIMESTAMPNS ? ms(*(struct timespec *)CMSG_DATA(stamp)) : now());
    } else {
        s->epoch++;
        close(fd);
    }
    free(s->in);
    s->in = NULL, s->have = 0;
}

static int by_value(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static void report(void) {
    /* The first sample is the client's lone trial of the workload, where it makes one. */
    int skip = sampled > 2 && samples[1].arrived > samples[0].ended, count = sampled - skip;
    double *sorted = calloc(count + 1, sizeof *sorted), open = 0, first = 1e300, last = 0;
    for (int i = 0; i < count; i++) {
        sorted[i] = samples[skip + i].ttft;
        open += samples[skip + i].ended - samples[skip + i].arrived;
        if (samples[skip + i].arrived < first) first = samples[skip + i].arrived;
        last = samples[skip + i].ended;
    }
    qsort(sorted, count, sizeof *sorted, by_value);
    printf("{\"served\":%d,\"ttft_p50\":%.2f,\"ttft_p99\":%.2f,\"mean_streams\":%.1f,\"first_request\":%.3f}\n", count,
           sorted[count / 2], sorted[(int)(count * 0.99)], count ? open / (last - first) : 0, first_request / 1e3);
}

int main(int argc, char **argv) {
    if (argc != 6) return fputs("usage: pacer PORT TTFT_MS GAP_MS LIFETIME_S FAIL_EVERY\n", stderr), 2;
    ttft_ms = atof(argv[2]), gap_ms = atof(argv[3]), fail_every = atoi(argv[5]);
    signal(SIGTERM, stop), signal(SIGALRM, stop), alarm(atoi(argv[4]));
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max < FDS ? files.rlim_max : FDS;
    setrlimit(RLIMIT_NOFILE, &files);

    int on = 1, listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), poller = epoll_create1(0);
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    setsockopt(listener, SOL_SOCKET, SO_TIMESTAMPNS, &on, sizeof on);
    setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[1])), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, FDS)) return perror("pacer"), 1;
    epoll_ctl(poller, EPOLL_CTL_ADD, listener, &(struct epoll_event){EPOLLIN, {.fd = listener}});

    while (!stopping) {
        struct epoll_event ready[256];
        int busy = firsts.head != firsts.tail || laters.head != laters.tail;
        for (int n = epoll_wait(poller, ready, 256, busy ? 1 : 100), i = 0, fd; i < n; i++)
            if (ready[i].data.fd != listener) receive(ready[i].data.fd);
            else while ((fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK)) >= 0)
                epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}});
        double t = now();
        for (struct queue *q = &firsts; q; q = q == &firsts ? &laters : NULL)
            for (struct due *d; q->head != q->tail && (d = &q->slots[q->head % RING])->at <= t; q->head++)
                if (d->epoch == streams[d->fd].epoch) token(d->fd, d->at);
    }
    report();
}
