/* The verbs. Each gets a number of operands that the table in main.c has checked. */
#pragma once

#include "client/ctl/arguments.h"

void verb_status(struct words operands);
void verb_ops(struct words operands);
void verb_ls(struct words operands);
void verb_clients(struct words operands);
void verb_top(struct words operands);
void verb_metrics(struct words operands);

void verb_run(struct words operands);
void verb_eval(struct words operands);
void verb_explain(struct words operands);
void verb_search(struct words operands);

void verb_put(struct words operands);
void verb_get(struct words operands);
void verb_rm(struct words operands);
void verb_append(struct words operands);
void verb_set(struct words operands);
void verb_share(struct words operands);
void verb_sync(struct words operands);
void verb_backup(struct words operands);
void verb_restore(struct words operands);

/* What the options of put say, for one name. */
gpuops_store_options put_options(void);

void verb_define(struct words operands);
void verb_call(struct words operands);

void verb_create(struct words operands);
void verb_upsert(struct words operands);
void verb_delete(struct words operands);

void verb_launch(struct words operands);
void verb_module(struct words operands);
void verb_compile(struct words operands);

void verb_bench(struct words operands);
