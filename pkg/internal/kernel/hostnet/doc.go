// Package hostnet keeps the node's network as sluice needs it: the eBPF programs
// on their hooks, the veth pair that turns the node's own traffic round, and the
// rules and routes that deliver packets to the relay.
//
// A Host compares the kernel with what it wants and corrects the difference,
// whenever netlink reports a change and on a timer for what netlink does not
// report. All that it makes outlives the process, and can be told from the work
// of others without a record: Cleanup needs only the pin directory.
//
// Everything acts on the network namespace of the process.
package hostnet
