// Package dns follows the queries that clients send to a cluster's DNS Service.
// It sends a query that goes unanswered to another endpoint, and searches a
// client's suffixes for a name that does not exist.
//
// A Session is the state machine of one flow. It does no I/O and reads no clock:
// its caller feeds it messages and the time, and it answers through a Link.
// ServeStream drives one over TCP.
//
// A query that needs nothing is never decoded in full, and both it and its reply
// pass byte for byte. The stages of the others are:
//
//	session.go   the query arrives, and replies are matched to it
//	exchange.go  one question goes to an endpoint, and then to more of them
//	search.go    NXDOMAIN came back: is there a walk to make, and over what?
//	walk.go      one suffix after another, from the cache or an exchange
//	rewrite.go   the name that was found answers the client's question
package dns
