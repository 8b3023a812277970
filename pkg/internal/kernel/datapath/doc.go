// Package datapath loads the eBPF programs and owns their maps. It writes the
// model into them, gives the relay its flow table, and reads them for operators.
package datapath
