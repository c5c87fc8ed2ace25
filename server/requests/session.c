/* Requests about the connection itself: the handshake, its lane, its handles. */
#include "server/base/log.h"
#include "server/requests/request.h"

#include <inttypes.h>
#include <stdio.h>

enum job_state handle_hello(struct job *job) {
    struct request *request = request_of(job);
    struct client *client = request->client;
    const Gpuops__Hello *hello = request->message->hello;
    if (hello->protocol != PROTOCOL_VERSION)
        return job_fail(job, GPUOPS_PROTOCOL, "gpuopsd %s speaks protocol %d, not %u",
                        GPUOPS_RELEASE, PROTOCOL_VERSION, hello->protocol);
    snprintf(client->label, sizeof client->label, "%s", hello->label);
    text_make_plain(client->label, "");
    client->greeted = true;
    request->reply.text = GPUOPS_RELEASE;
    return JOB_DONE;
}

enum job_state handle_open_lane(struct job *job) {
    struct request *request = request_of(job);
    struct transport *transport = request->client->transport;
    transport->open_lane(transport, &request->descriptor, request->message->open_lane->layout,
                         &job->error);
    return JOB_DONE;
}

enum job_state handle_release_request(struct job *job) {
    struct request *request = request_of(job);
    const Gpuops__Release *release = request->message->release;
    for (size_t i = 0; i < release->n_handles; i++)
        if (!handle_release(request->client, release->handles[i]) && !job->error.status)
            error_format(&job->error, GPUOPS_NOT_FOUND,
                         "this connection has no handle %" PRIu64 "; any others were released",
                         release->handles[i]);
    return JOB_DONE;
}
