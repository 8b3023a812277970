// The eBPF half of sluice, compiled as one object so that the hooks share maps.
//
// A flow has up to three legs, each an address pair that packets are seen with:
//
//     client ==OUTER== frontend | source ==MIDDLE== endpoint
//                               | masked ===WIRE=== endpoint
//
// The relay ends the outer leg in one socket and starts the middle leg from
// another. When the kernel carries the flow, packets cross between the two legs
// here instead: a client's on ingress, an endpoint's on egress. Netfilter thus
// sees the middle leg in both directions, as it would after DNAT. The wire leg
// exists where the source is masqueraded, which happens outside netfilter too.

#include "control.c"
#include "egress.c"
#include "ingress.c"
#include "lookup.c"

// This makes types that no map holds appear in the object, for the generator of Go code.
const struct {
	struct message message;
	enum operation operation;
	enum status status;
	enum outcome outcome;
	enum chore chore;
	enum reason reason;
	enum verdict verdict;
	enum carrier carrier;
	enum link_flag link_flag;
	enum address_flag address_flag;
	enum range_kind range_kind;
	enum relay_socket relay_socket;
	enum stream_flag stream_flag;
	enum leg leg;
	enum side side;
} *shared_types;

// The kernel offers its routing and conntrack lookups only to programs whose
// licence is compatible with its own.
char LICENSE[] SEC("license") = "Dual BSD/GPL";
