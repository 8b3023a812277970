// Package hostnet keeps the node's network as sluice needs it: the eBPF programs
// on their hooks, the veth pair that leads to the relay's network namespace, the
// inside of that namespace, and routes to Services on a node with no default route.
//
// A Host compares the kernel with what it wants and corrects the difference, whenever netlink reports a change and on a
// timer for what netlink does not report. What it makes on the node outlives the process; the veth pair lasts as long
// as the relay's namespace. Links, filters and routes are recognised as sluice's by their names or route protocol, so
// Cleanup needs only the pin directory.
//
// "The node" is the network namespace of the process.
package hostnet
