/* The threads that run a kernel's parallel loops, in place of TVM's. It is linked into every threaded library, and a
   process uses the first copy that it loads.

   TVM's pool waits for every worker, so one that has lost its CPU costs the call a scheduler tick: milliseconds, for a
   kernel of microseconds. Here the caller only offers each worker its part, and runs those that have not been started. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

/* As in TVM's c_backend_api.h. */
typedef struct {
  void *barrier;
  int32_t parts;
} Loop;
typedef int (*Body)(int part, Loop *loop, void *closure);
void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message);

enum { IDLE, OFFERED, RUNNING, STOPPED };
enum { MOST_THREADS = 1024, SPINS_BETWEEN_CHECKS = 64 };
/* A worker keeps its CPU between the layers of a model, shares it for a while longer, and then sleeps. */
static const double KEEP_SECONDS = 200e-6, AWAKE_SECONDS = 5e-3;

/* Two cache lines, as x86 fetches them in pairs. */
typedef struct {
  _Alignas(128) atomic_int state;
  atomic_int asleep, callers_cpu;
  int part, result;
  Body body;
  Loop loop;
  void *closure;
  pthread_t thread;
  pthread_mutex_t lock;
  pthread_cond_t wake;
} Worker;

/* OpenMP's GOMP_parallel. */
typedef void (*Team)(void (*member)(void *), void *argument, unsigned threads, unsigned flags);

/* Each calling thread has its own workers, unless it borrows a team. */
typedef struct {
  int wanted, hired, busy;
  Team team;
  Worker *workers[MOST_THREADS];
} Pool;

static pthread_key_t own_pool;
static pthread_once_t started = PTHREAD_ONCE_INIT;

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int current_cpu(void) {
#ifdef __linux__
  return sched_getcpu();
#else
  return -1;
#endif
}

/* Linux can wake a worker on its caller's CPU and leave it there for seconds, above all in virtual machines. */
static void keep_off(int cpu) {
#ifdef __linux__
  /* It stays within the CPUs that anyone else last gave it. */
  static _Thread_local cpu_set_t given, chosen;
  cpu_set_t current;
  if (cpu < 0 || cpu != current_cpu() || sched_getaffinity(0, sizeof current, &current)) return;
  if (!CPU_EQUAL(&current, &chosen)) given = current;
  chosen = given;
  CPU_CLR(cpu, &chosen);
  if (sched_setaffinity(0, sizeof chosen, &chosen)) sched_yield();
#endif
}

static void sleep_until_needed(Worker *worker) {
  pthread_mutex_lock(&worker->lock);
  worker->asleep = 1;
  while (worker->asleep && worker->state == IDLE) pthread_cond_wait(&worker->wake, &worker->lock);
  worker->asleep = 0;
  pthread_mutex_unlock(&worker->lock);
}

static void tell(Worker *worker, int state) {
  worker->state = state;
  if (!worker->asleep) return;
  pthread_mutex_lock(&worker->lock);
  worker->asleep = 0;
  pthread_cond_signal(&worker->wake);
  pthread_mutex_unlock(&worker->lock);
}

static int claim(Worker *worker, int state) {
  int expected = OFFERED;
  return worker->state == OFFERED && atomic_compare_exchange_strong(&worker->state, &expected, state);
}

static void *serve(void *argument) {
  Worker *worker = argument;
  for (double last_needed = now(); worker->state != STOPPED;) {
    keep_off(worker->callers_cpu);
    for (int spin = 0; spin < SPINS_BETWEEN_CHECKS; spin++, relax()) {
      if (!claim(worker, RUNNING)) continue;
      worker->result = worker->body(worker->part, &worker->loop, worker->closure);
      worker->state = IDLE;
      last_needed = now();
      break;
    }
    double waited = now() - last_needed;
    if (waited > AWAKE_SECONDS) {
      sleep_until_needed(worker);
      last_needed = now();
    } else if (waited > KEEP_SECONDS) {
      sched_yield();
    }
  }
  return NULL;
}

static void disband(void *argument) {
  Pool *pool = argument;
  for (int part = 1; part <= pool->hired; part++) {
    tell(pool->workers[part], STOPPED);
    pthread_join(pool->workers[part]->thread, NULL);
    free(pool->workers[part]);
  }
  free(pool);
}

/* A forked child has none of the threads. */
static void forget_workers(void) {
  Pool *pool = pthread_getspecific(own_pool);
  if (pool) pool->hired = 0;
}

static void start(void) {
  pthread_key_create(&own_pool, disband);
  pthread_atfork(NULL, NULL, forget_workers);
}

static Pool *find_pool(void) {
  pthread_once(&started, start);
  Pool *pool = pthread_getspecific(own_pool);
  if (!pool) pthread_setspecific(own_pool, pool = calloc(1, sizeof *pool));
  return pool;
}

/* Gives the number of threads there are, the caller's included: fewer than wanted if the system refuses more. */
static int hire(Pool *pool) {
  while (pool->hired + 1 < pool->wanted) {
    Worker *worker = aligned_alloc(_Alignof(Worker), sizeof *worker);
    if (!worker) break;
    *worker = (Worker){.part = pool->hired + 1, .callers_cpu = current_cpu()};
    pthread_mutex_init(&worker->lock, NULL);
    pthread_cond_init(&worker->wake, NULL);
    if (pthread_create(&worker->thread, NULL, serve, worker)) {
      free(worker);
      break;
    }
    pool->workers[++pool->hired] = worker;
  }
  return pool->wanted > pool->hired ? pool->hired + 1 : pool->wanted;
}

void tilescout_use_threads(int threads) {
  Pool *pool = find_pool();
  if (pool) pool->wanted = threads < MOST_THREADS ? threads : MOST_THREADS;
}

void tilescout_use_team(Team team) {
  Pool *pool = find_pool();
  if (pool) pool->team = team;
}

typedef struct {
  Body body;
  Loop loop;
  void *closure;
  atomic_int next, failed;
} Shared;

/* A team may have fewer threads than were asked for. */
static void take_parts(void *argument) {
  Shared *shared = argument;
  for (int part; (part = shared->next++) < shared->loop.parts;) {
    if (shared->body(part, &shared->loop, shared->closure)) shared->failed = 1;
  }
}

static int finish(Pool *pool, int failed) {
  pool->busy = 0;
  if (failed) TVMFFIErrorSetRaisedFromCStr("RuntimeError", "A parallel loop failed, most likely for lack of memory.");
  return failed ? -1 : 0;
}

/* Takes the place of TVMBackendParallelLaunch. The body divides its loop by the number of parts. */
int tilescout_launch(Body body, void *closure, int unused) {
  Pool *pool = find_pool();
  Loop loop = {NULL, !pool || pool->wanted < 2 || pool->busy ? 1 : pool->team ? pool->wanted : hire(pool)};
  if (loop.parts == 1) return body(0, &loop, closure);
  pool->busy = 1;
  if (pool->team) {
    Shared shared = {body, loop, closure, 0, 0};
    pool->team(take_parts, &shared, loop.parts, 0);
    return finish(pool, shared.failed);
  }
  for (int part = 1, cpu = current_cpu(); part < loop.parts; part++) {
    Worker *worker = pool->workers[part];
    worker->body = body, worker->loop = loop, worker->closure = closure;
    atomic_store_explicit(&worker->callers_cpu, cpu, memory_order_relaxed);
    tell(worker, OFFERED);
  }
  int failed = body(0, &loop, closure);
  for (int part = 1; part < loop.parts; part++) {
    if (claim(pool->workers[part], IDLE)) pool->workers[part]->result = body(part, &loop, closure);
  }
  for (int part = 1; part < loop.parts; part++) {
    for (long spin = 1; pool->workers[part]->state != IDLE; spin++, relax()) {
      /* After about 100 microseconds: the worker may be waiting for this CPU. */
      if (spin > 4096 && spin % SPINS_BETWEEN_CHECKS == 0) sched_yield();
    }
    failed |= pool->workers[part]->result;
  }
  return finish(pool, failed);
}
