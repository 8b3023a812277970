// The handling of a packet that has a flow. Each direction is handled at one tc hook:
//
//                        the client's packets    the endpoint's packets
//     pod, outside       ingress, untranslated   egress, translated back
//     the node itself    egress, translated      ingress, still translated
#pragma once

#include "../bypass/bypass.h"
#include "../relay/handoff.h"
#include "../relay/obstacles.h"
#include "retry.h"

// Go may take this long over a DNS query, while it asks for other names.
#define DNS_SEARCH_MS 2000

// note_dns_reply records the time of a reply that leaves by the pod link on which its query came in. Go caches only
// such replies. The reply to a query with a forged source leaves by another link, and must not be cached for the
// forger.
GLOBAL enum nothing note_dns_reply(struct __sk_buff *skb, struct flow *flow)
{
	__u32 ifindex = flow ? flow->captures[CLIENT].ifindex : 0;
	struct link *link = find_link(ifindex);

	if (flow && link && link->flags & LINK_POD && (skb->ifindex == ifindex || skb->ifindex == link->bridge_ifindex))
		flow->sides[ENDPOINT].peer.timestamp = now_ms() ?: 1;
	return DONE;
}

INLINE bool relay_takes_datagram(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	enum relay_state relay;

	// ICMP errors go straight to the peers, and conntrack reassembles fragments. The relay needs only the fragments
	// of a DNS answer, because Go may have rewritten the question and must restore it.
	if (is_error(p) || (is_fragment(p) && !(flow->dns && p->place.from == ENDPOINT)))
		return false;
	if (!flow->target.number)
		return true;
	relay = state_of_relay(p->ipv6);
	if (relay >= RELAY_BEHIND && flow->dns && p->place.from == ENDPOINT && !flow->from_node)
		note_dns_reply(skb, flow);
	if (relay == RELAY_OPEN && flow->dns && p->place.from == CLIENT)
		ENSURE(flow->deadline, lately().ms);
	if (relay != RELAY_BEHIND)
		return relay == RELAY_OPEN;
	// A relay that is behind gets no new query, but still the answers that it waits for.
	return flow->dns && p->place.from == ENDPOINT && after(flow->deadline + DNS_SEARCH_MS, now_ms());
}

// takes_detour reports whether a packet of a relayed flow goes to the relay's namespace.
// For TCP this is where a hand-off may happen.
INLINE bool takes_detour(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	if (flow->dials_from_node || !may_capture(skb, p, flow))
		return false;
	if (flow->branch)
		return true;
	if (p->tuple.protocol == PROTO_UDP)
		return relay_takes_datagram(skb, p, flow);
	return is_spliced(flow) && (!is_segment(p) || peer_speaks(skb, p));
}

// note_passing records a packet that goes from one peer to the other.
INLINE void note_passing(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	if (is_segment(p) && p->place.from == CLIENT)
		note_segment(flow, p, CLIENT);
	else if (is_segment(p))
		note_segment(flow, p, ENDPOINT);
	if (is_segment(p) && p->flags & TCP_SYN)
		note_syn_options(skb, p, flow);
	if (is_segment(p) && flow->carrier == CARRIER_HANDOFF)
		ENSURE(flow->crossed[~p->place.from & 1], true);
	// A stray segment is no answer to a SYN, and must not end the retries.
	if (!is_segment(p) || p->place.from == CLIENT || flow->sides[ENDPOINT].peer.flags)
		note_activity(skb, p, flow);
}

// bypass sends a peer's packet past netfilter, once try_bypass has allowed it. An endpoint's segment then skips tc
// egress on the client's link, where a spliced connection's are captured, so it is sent to the relay from here.
INLINE enum action bypass(struct __sk_buff *skb, struct packet *p, struct flow *flow)
{
	if (!translate(skb, p, flow))
		return drop_unedited();
	if (is_spliced(flow) && p->place.from == ENDPOINT && peer_speaks(skb, p)) {
		note_activity(skb, p, flow);
		return enter_relay(skb, p);
	}
	note_passing(skb, p, flow);
	return forward(skb, hop_of(flow, p->place.from));
}

// send_to_netfilter lets a client's packet go on from ingress.
INLINE enum action send_to_netfilter(struct __sk_buff *skb, const struct packet *p, const struct flow *flow)
{
	// Every packet is tagged, not only the first. If conntrack has lost the flow's entry, the next packet makes a
	// new one, and must get the same DNAT.
	tag_endpoint(skb, flow->target.number);
	if (!flow->target.number)
		skb->priority = TAG_REFUSE;
	if (is_segment(p) && !(p->flags & TCP_SYN) && !flow->loosened)
		set_note(skb, NOTE_KNOWN);
	return NEXT;
}

#define LOOPBACK_IFINDEX 1

// refuse_from_egress has nftables refuse an untranslated SYN from a socket of the node. The SYN has already passed
// OUTPUT, so it is redirected to the ingress of loopback, and refused in PREROUTING like a pod's.
GLOBAL enum action refuse_from_egress(struct __sk_buff *skb, const struct packet *p)
{
	const __u8 loopback_mac[ETH_ALEN] = {};

	if (!p)
		return DROP;
	expire_conntrack(skb, &p->tuple, 0);
	if (!ensure_ethernet(skb, p) || bpf_skb_store_bytes(skb, 0, loopback_mac, sizeof(loopback_mac), 0))
		return drop_unedited();
	set_note(skb, NOTE_REFUSED);
	return bpf_redirect(LOOPBACK_IFINDEX, BPF_F_INGRESS);
}

// return_to_relay brings a DNS flow from the direct lane into Go, if Go can take its query. A resolver
// may keep one socket for months, and would otherwise go without DNS handling for all that time.
GLOBAL enum nothing return_to_relay(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	struct settings *node = only_entry(&settings);

	if (!p || !flow || !node || p->tuple.protocol != PROTO_UDP || p->place.from != CLIENT || is_error(p))
		return DONE;
	if (relay_is_open(p->ipv6) && !obstacle_on_node(p, node) && !obstacle_on_path(skb, p))
		flow->carrier = CARRIER_RELAY;
	return DONE;
}

// note_first_reply judges a UDP endpoint by its first answer. A datagram shows that it works, and an ICMP error is
// reported as its failure.
INLINE void note_first_reply(struct __sk_buff *skb, const struct packet *p, const struct flow *flow)
{
	if (p->shape == SHAPE_ERROR)
		report_fault(flow, REASON_ENDPOINT_FAILED, cause_of_refusal(skb, p));
	else if (!is_error(p))
		trust_endpoint(&flow->target);
}

// carry_packet handles one packet of a flow. It returns STARTED if the flow has just left the relay without an
// endpoint. The caller must then pick one and call again.
GLOBAL enum action carry_packet(struct __sk_buff *skb, struct packet *p, struct flow *flow)
{
	if (!p || !flow)
		return DROP;
	if (flow->target.proxy_size && p->place.from == ENDPOINT) {
		// After the hand-off, a SYN-ACK is for a new connection on the same tuple, which would get no PROXY
		// header. Unless it is a late copy of the first, the old connection is over, so the client's next SYN
		// replaces the flow and goes to the relay.
		if (is_syn_ack(p) && flow->carrier != CARRIER_RELAY) {
			if (p->seq != flow->sides[ENDPOINT].peer.isn)
				flow->ended = true;
			return drop(REASON_NEEDS_RELAY);
		}
		if (!raise_answer(skb, p, flow))
			return drop_unedited();
	}
	// A refusal may start a rescue, and a SYN-ACK may race with one. The carrier is then the relay, and shake_hands
	// below gets the packet.
	if (flow->carrier == CARRIER_DIRECT && !flow->answered && p->place.from == ENDPOINT &&
	    p->tuple.protocol == PROTO_TCP) {
		if (is_syn_ack(p))
			settle_direct(flow->slot);
		else if (is_refusal(p, flow) && !rescue_refused(flow) && hides_refusal(skb, p, flow))
			return drop(REASON_HIDDEN_REFUSAL);
	}
	if (!flow->answered && p->place.from == ENDPOINT && p->tuple.protocol == PROTO_UDP)
		note_first_reply(skb, p, flow);
	if (flow->dns && flow->carrier != CARRIER_RELAY)
		return_to_relay(skb, p, flow);
	if (flow->carrier == CARRIER_RELAY) {
		bool opening = p->tuple.protocol == PROTO_TCP && flow->stage != STAGE_SPLICED;
		enum step step = opening ? shake_hands(skb, p, flow) : STEP_PASS;

		if (step == STEP_REFUSE && p->egress)
			return refuse_from_egress(skb, p);
		if (step == STEP_HOLD) {
			if (is_syn(p) || is_syn_ack(p))
				note_activity(skb, p, flow);
			return swallow();
		}
		if (takes_detour(skb, p, flow)) {
			note_activity(skb, p, flow);
			note_capture(skb, p, flow);
			return enter_relay(skb, p);
		}
	}
	if (!p->egress && !flow->from_node && try_bypass(skb, p, flow))
		return bypass(skb, p, flow);
	if (flow->carrier == CARRIER_DIRECT && !flow->target.number && may_open(p) && p->place.from == CLIENT)
		return STARTED;
	note_passing(skb, p, flow);
	if (needs_lowering(p, flow) && !lower_syn(skb, p, flow))
		return swallow_for(flow->target.proxy_size ? REASON_NO_MEMORY : REASON_NEEDS_RELAY);
	return !p->egress && p->place.from == CLIENT ? send_to_netfilter(skb, p, flow) : NEXT;
}

// carry is inlined into the hook, and picks the endpoint on carry_packet's behalf. Picking needs most of the 512 bytes
// of stack, and so cannot be done from deeper in the chain of calls.
INLINE enum action carry(struct __sk_buff *skb, struct packet *p, struct flow *flow)
{
	enum action action = carry_packet(skb, p, flow);

	if (action == STARTED && ensure_endpoint(flow)) {
		action = carry_packet(skb, p, flow);
	} else if (action == STARTED) {
		// The client's next try begins a new flow.
		flow->ended = true;
		action = swallow_for(REASON_RESTARTED);
	}
	mind_load(flow);
	mind_outcome(p, flow);
	return action;
}
