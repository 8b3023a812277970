package contract

import (
	"context"
	"net/netip"
)

// Names is what the relay can find out about DNS for the daemon. CheckDomain and ExplainName ask the DNS
// Services' endpoints from a socket of the node. Every method may be called from any goroutine.
type Names interface {
	// CheckDomain asks the DNS servers whether the cluster domain exists. Retries of short names then use the domain
	// that it returns, or stop if that domain is absent.
	CheckDomain(ctx context.Context) Domain
	// ExplainName looks a name up as the client's resolver would. It changes nothing.
	ExplainName(ctx context.Context, client netip.Addr, name string, qtype uint16) (NameExplanation, error)
	// DistrustServices drops the cached answers about Services, and keeps no new ones until the next SetNode. It is for
	// a time in which the relay will hear of no change.
	DistrustServices()
}

// Domain is the cluster domain in force.
type Domain struct {
	Name  string
	State DomainState
}

// DomainState says what the cluster's DNS has shown of a domain.
type DomainState string

// The states of a domain. Retries are off only while it is absent.
const (
	DomainUnconfirmed DomainState = "unconfirmed"
	DomainConfirmed   DomainState = "confirmed"
	DomainLearned     DomainState = "learned"
	DomainAbsent      DomainState = "absent"
)

// NameExplanation is part of the output of `sluice explain`, so fields may be added but not changed.
type NameExplanation struct {
	// Pod is "namespace/name", or empty if the client is no known pod.
	Pod string `json:"pod,omitempty"`
	// Steps holds each question in turn. If a name resolves, the last step has its records.
	Steps []NameStep `json:"steps"`
}

// NameStep is one question of a lookup.
type NameStep struct {
	Name string `json:"name"`
	// Retry is true if the question comes from sluice's retry of a short name, and not from the client's resolver.
	Retry  bool       `json:"retry"`
	Source NameSource `json:"source"`
	// Server is the endpoint that was asked.
	Server string `json:"server,omitempty"`
	// CachedSeconds is how much longer a cache holds the answer.
	CachedSeconds int      `json:"cachedSeconds,omitempty"`
	Rcode         string   `json:"rcode"`
	Records       []string `json:"records"`
}

// NameSource says who would answer a question.
type NameSource string

// The sources of an answer.
const (
	FromKernelCache NameSource = "kernel-cache"
	FromRelayCache  NameSource = "relay-cache"
	FromServer      NameSource = "server"
)
