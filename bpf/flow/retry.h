// Retries in the direct lane when Go cannot help. They ride on the client's own retransmissions.
#pragma once

#include "../relay/rescue.h"

#define MOST_RETRIES 3
// nftables draws for the node's own clients, and may draw the failing endpoint again.
#define MOST_NODE_RETRIES 8

INLINE bool has_waited(const struct flow *flow)
{
	return flow->waiting_since && now_ms() - flow->waiting_since >= SHORTEST_TIMEOUT_MS;
}

// may_retry reports whether the connection has tries left, and a good endpoint to spend one on.
INLINE bool may_retry(const struct flow *flow)
{
	struct service *service = find_service(flow->target.port_id);

	if (!service || flow->retries >= (flow->from_node ? MOST_NODE_RETRIES : MOST_RETRIES))
		return false;
	// Under affinity and source-hash, nftables knows only one endpoint.
	if (flow->from_node && service->node_pin[flow->target.set & 1])
		return false;
	return has_good_endpoint(&flow->target, &flow->legs[ORIGINAL].src);
}

// note_silence reports an unanswered SYN, and has the client avoid the endpoint. If the endpoint has accepted other
// connections meanwhile, a packet was probably just lost, and the endpoint is not avoided.
INLINE void note_silence(const struct flow *flow)
{
	report_fault(flow, REASON_DIAL_FAILED, CAUSE_TIMED_OUT);
	if (!answers_others(&flow->target, flow->waiting_since))
		avoid_endpoint(&flow->target, &flow->legs[ORIGINAL].src, AVOID_TIME);
}

INLINE void count_retry(struct flow *flow)
{
	flow->retries += flow->retries < MOST_NODE_RETRIES;
	COUNT(retries, 1);
	METER(flow->target.port_id, retries, 1);
}

// move_on gives a flow another endpoint, after its SYN went unanswered. It reports
// whether the flow still has one.
INLINE bool move_on(struct __sk_buff *skb, struct flow *flow)
{
	bool translated = was_translated(skb, &flow->legs[ORIGINAL]);
	__u32 number;

	if (translated)
		note_silence(flow);
	begin_waiting(flow);
	number = flow->target.number;
	// Take what pick finds even if it is failing too, since the present endpoint has just left a SYN unanswered.
	if (!pick(&flow->target, &flow->legs[ORIGINAL].src, FOR_FLOW))
		return member_of(&flow->target) != NULL;
	if (flow->target.number != number)
		count_retry(flow);
	if (flow->target.number != number || !translated)
		expire_conntrack(skb, &flow->legs[ORIGINAL], 0);
	return true;
}

// hides_refusal reports whether an endpoint's refusal is to be dropped, so that the
// client sends its SYN again and another endpoint gets it.
GLOBAL bool hides_refusal(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	bool hides;

	if (!p || !flow)
		return false;
	if (is_segment(p))
		avoid_endpoint(&flow->target, &flow->legs[ORIGINAL].src, AVOID_TIME);
	hides = is_segment(p) && may_retry(flow);
	report_fault(flow, hides ? REASON_DIAL_FAILED : REASON_ENDPOINT_FAILED, cause_of_refusal(skb, p));
	if (hides)
		expire_conntrack(skb, &flow->legs[ORIGINAL], 0);
	return hides;
}
