// The eBPF half of sluice, compiled as one object so that the hooks share maps.
//
// eBPF and Go choose a flow's endpoint, and conntrack translates it. A first packet
// gets the endpoint's number as a tag, by which one nftables rule makes the DNAT.
//
//     client -- ingress --+---------------+-- netfilter: DNAT, firewall, routes -- endpoint
//                         +--> relay -->--+
//
// The folders, from the bottom up:
//
//     packet   reading and editing headers
//     maps     the node and the Services, as the daemon describes them
//     choice   the Service rules, and picking an endpoint
//     flow     the flow table, and a flow's life from its first packet
//     relay    the detour through Go: the handshake, the splice and the hand-off
//     bypass   replaying what netfilter did, for lasting flows
//     dns      answering repeated queries from the cache
//     hooks    the programs

#include "hooks/control.c"
#include "hooks/egress.c"
#include "hooks/ingress.c"
#include "hooks/lookup.c"
#include "hooks/return.c"

// This makes types that no map holds appear in the object, for the generator of Go code.
const struct {
	struct message message;
	struct event event;
	struct label label;
	struct loosening loosening;
	enum operation operation;
	enum status status;
	enum outcome outcome;
	enum task task;
	enum reason reason;
	enum verdict verdict;
	enum carrier carrier;
	enum event_kind event_kind;
	enum label_kind label_kind;
	enum flow_state flow_state;
	enum format1_program format1_program;
	enum link_flag link_flag;
	enum address_flag address_flag;
	enum range_kind range_kind;
	enum relay_socket relay_socket;
	enum stream_flag stream_flag;
	enum tag tag;
	enum home_slots home_slots;
	enum leg leg;
	enum side side;
	enum stage stage;
	enum dns_limit dns_limit;
	enum algorithm algorithm;
	enum endpoint_set endpoint_set;
	enum cause cause;
	enum ending ending;
	enum handshake_buckets handshake_buckets;
	enum frontend_kind frontend_kind;
} *shared_types;

// The kernel offers its conntrack functions only to programs whose licence is
// compatible with its own.
char LICENSE[] SEC("license") = "Dual BSD/GPL";
