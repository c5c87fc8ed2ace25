/* Workers: threads for what can be slow. A task's `run` touches only what the task holds, and none
 * of the loop's state. Everything else here is for the loop's thread. */
#pragma once

#include "server/base/wait_queue.h"

#include <event2/event.h>

/* Each kind has workers of its own, so a name service that hangs holds up nothing else. */
enum task_kind {
    TASK_CLOSE,
    TASK_NAMES, /* whatever may ask the name service */
    TASK_MEMORY,
    TASK_PLAN,
    TASK_DISK,
    TASK_COMMIT,   /* to the state folder */
    TASK_FUNCTION, /* plans that call functions */
    TASK_HEADER,   /* of a bundle */
    TASK_KEYS,
    TASK_KIND_COUNT,
};

/* Zero but for the two functions, when it is started. */
struct task {
    void (*run)(struct task *task);     /* on a worker */
    void (*destroy)(struct task *task); /* on the loop, once it has both ended and been released */
    struct wait_queue ended;
    enum task_kind kind;
    bool is_pending, is_released;
    struct link link;
};

/* Starts no thread: a worker starts when a task finds none idle. */
bool workers_open(struct event_base *events);
/* Waits for every task, and ends the threads. Later tasks run at once, on the loop. */
void workers_close(void);
/* Takes in the tasks that have ended. True if there were any. Costs one load if there are none. */
bool workers_collect(void);
bool workers_are_busy(void);
bool workers_have(enum task_kind kind);

/* Where no thread can be started, the task runs and ends inside this call. */
void task_start(enum task_kind kind, struct task *task);
/* The caller no longer needs the task, whether or not it has ended. */
void task_release(struct task *task);
