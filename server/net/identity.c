/* A client's user and groups: the kernel's word for its peer, or the config's for a tenant. */
#include "server/net/identity.h"

#include "proto/util.h"
#include "server/base/users.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

struct socket_path socket_path(int fd) {
    struct sockaddr_un address = {0};
    struct socket_path path = {0};
    if (!getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}) &&
        address.sun_family == AF_UNIX)
        memcpy(path.text, address.sun_path, sizeof path.text - 1);
    return path;
}

const struct tenant *tenant_of(const struct settings *settings, int fd) {
    return settings->tenant_count ? settings_tenant(settings, socket_path(fd).text) : NULL;
}

static bool become_tenant(const struct settings *settings, const struct tenant *tenant,
                          struct identity *who, struct error *error) {
    who->uid = tenant->uid;
    who->gid = (gid_t)-1; /* the list has its primary group too */
    if (!(who->groups = calloc(tenant->group_count + 1, sizeof(gid_t))))
        return fail_no_memory(error);
    who->group_count = tenant->group_count;
    memcpy(who->groups, settings->tenant_groups + tenant->first_group,
           who->group_count * sizeof(gid_t));
    return true;
}

static bool read_groups(int fd, struct identity *who, struct error *error) {
    socklen_t bytes = 0;
    if (!getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, NULL, &bytes) || errno != ERANGE)
        return true;
    if (!(who->groups = malloc(bytes)))
        return fail_no_memory(error);
    if (!getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, who->groups, &bytes))
        who->group_count = bytes / sizeof(gid_t);
    for (size_t i = 0; i < who->group_count; i++)
        if (gid_is_ambiguous(who->groups[i]))
            who->groups[i] = (gid_t)-1;
    return true;
}

bool identify(const struct settings *settings, const struct tenant *tenant, int fd,
              struct identity *who, struct error *error) {
    struct ucred peer;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}))
        return fail(error, GPUOPS_DENIED, "cannot tell who connects: %s", strerror(errno));
    /* Only ever shown. It is 0 where the daemon's PID namespace lacks the process. */
    *who = (struct identity){.pid = peer.pid};
    if (tenant)
        return become_tenant(settings, tenant, who, error);
    if (uid_is_ambiguous(peer.uid))
        return fail(error, GPUOPS_DENIED,
                    "the daemon runs in a user namespace, where uid %u stands for every user that "
                    "is not mapped: map your uid there, or run the daemon outside it",
                    peer.uid);
    who->uid = peer.uid;
    who->gid = gid_is_ambiguous(peer.gid) ? (gid_t)-1 : peer.gid;
    return read_groups(fd, who, error);
}
