// Package dns follows the queries that clients send to a cluster's DNS Service.
// It sends a query that goes unanswered to another endpoint, searches a client's
// suffixes for a name that does not exist, and keeps each pod's answers.
//
// A Session is the state machine of one flow. It does no I/O and reads no clock:
// its caller feeds it messages and the time, and it answers through a Link.
// ServeStream drives one over TCP.
//
// A walk is a search for a name under one suffix after another. A probe is one of a walk's queries.
//
// A query that needs no help passes byte for byte, and so does its reply. The stages are:
//
//	session.go   the query arrives, and replies are matched to it
//	exchange.go  one question goes to the cache, to an endpoint, and then to more of them
//	search.go    NXDOMAIN came back: is there a walk to make, and over what?
//	walk.go      one suffix after another, each with an exchange of its own
//	rewrite.go   the name that was found answers the client's question
//
// The cache lies below the walks, and holds only what a server has said:
//
//	lease.go      who may be answered from it
//	cache.go      whose answers it has room for, and which of them eBPF gets
//	entry.go      for how long a reply holds, and whether its records rotate
//	directory.go  whether a reply agrees with the Services, and so can be kept fresh
package dns
