// sk_lookup: gives the packets of relayed flows to the relay's sockets. It runs
// for packets that are delivered to the node and match no connected socket.

#include "decide.h"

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

// deliver never falls back on the ordinary lookup, which would offer a Service's
// packet to whatever listens on that port of the node.
INLINE int deliver(struct bpf_sk_lookup *ctx, enum relay_socket role)
{
	struct bpf_sock *sk = relay_socket(ctx->family == AF_INET6, role);
	long err;

	if (!sk)
		return SK_DROP;
	err = bpf_sk_assign(ctx, sk, 0);
	bpf_sk_release(sk);
	return err ? SK_DROP : SK_PASS;
}

SEC("sk_lookup")
int sluice_lookup(struct bpf_sk_lookup *ctx)
{
	struct flow_entry *entry;
	struct tuple tuple = {};
	struct place place;
	bool from_client, from_endpoint;

	read_lookup(&tuple, ctx);
	entry = find_leg(&tuple, &place);
	if (!entry || entry->flow.carrier == CARRIER_REMAPPED)
		return tuple.dport == relay_port && is_loopback(&tuple.dst) ? SK_DROP : SK_PASS;
	from_client = place.leg == OUTER && place.from == CLIENT;
	from_endpoint = place.leg == MIDDLE && place.from == ENDPOINT;
	if (!from_client && !from_endpoint)
		return SK_PASS;
	if (tuple.protocol == PROTO_UDP)
		return deliver(ctx, from_client ? SOCKET_CLIENTS : SOCKET_ENDPOINTS);
	return from_client && entry->flow.carrier == CARRIER_RELAY ? deliver(ctx, SOCKET_LISTENER) : SK_DROP;
}
