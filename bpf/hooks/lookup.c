// sk_lookup: gives the packets of relayed flows to the relay's few sockets, whatever their
// address. It runs for packets that are delivered locally and match no connected socket.

#include "../flow/table.h"
#include "../relay/sockets.h"

INLINE void read_lookup(struct tuple *tuple, const struct bpf_sk_lookup *ctx)
{
	if (ctx->family == AF_INET) {
		set_ipv4(&tuple->src, ctx->remote_ip4);
		set_ipv4(&tuple->dst, ctx->local_ip4);
	} else {
		for (int i = 0; i < 4; i++) {
			tuple->src.words[i] = ctx->remote_ip6[i];
			tuple->dst.words[i] = ctx->local_ip6[i];
		}
	}
	tuple->sport = bpf_ntohs(ctx->remote_port);
	tuple->dport = ctx->local_port;
	tuple->protocol = ctx->protocol;
}

INLINE enum sk_action drop_undelivered(void)
{
	COUNT(reasons[REASON_NO_FLOW], 1);
	return SK_DROP;
}

// deliver never falls back on the ordinary lookup, which would offer a Service's
// packet to whatever listens on that port of the node.
INLINE enum sk_action deliver(struct bpf_sk_lookup *ctx, enum relay_socket role)
{
	struct bpf_sock *sk = relay_socket(ctx->family == AF_INET6, role);
	long err;

	if (!sk)
		return drop_undelivered();
	err = bpf_sk_assign(ctx, sk, 0);
	bpf_sk_release(sk);
	return err ? drop_undelivered() : SK_PASS;
}

// On the node, the relay's sockets serve only the flows that it dials from there.
SEC("sk_lookup")
int sluice_lookup(struct bpf_sk_lookup *ctx)
{
	struct tuple tuple = {};
	struct place place;
	struct flow *flow;

	read_lookup(&tuple, ctx);
	flow = find_flow(&tuple, &place);
	if (!flow || !flow->dials_from_node || (place.leg == ORIGINAL) != (place.from == CLIENT))
		return SK_PASS;
	if (tuple.protocol == PROTO_UDP)
		return deliver(ctx, place.from == CLIENT ? SOCKET_NODE_CLIENTS : SOCKET_NODE_ENDPOINTS);
	// The listener gets the SYN only once Go has reached an endpoint. Otherwise the stack finds no socket, and
	// refuses the SYN.
	return place.from == CLIENT && flow->stage == STAGE_SPLICED ? deliver(ctx, SOCKET_LISTENER) : SK_PASS;
}

// In the relay's namespace, each TCP connection has sockets of its own, and only UDP needs this.
SEC("sk_lookup")
int sluice_relay_lookup(struct bpf_sk_lookup *ctx)
{
	struct tuple tuple = {};
	struct place place = {};

	read_lookup(&tuple, ctx);
	if (tuple.protocol != PROTO_UDP || !locate(&tuple, &place))
		return drop_undelivered();
	return deliver(ctx, place.from == CLIENT ? SOCKET_CLIENTS : SOCKET_ENDPOINTS);
}
