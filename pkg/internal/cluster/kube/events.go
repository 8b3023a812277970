package kube

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
)

// eventTimeout keeps a slow API server from holding up the Events behind this one.
const eventTimeout = 15 * time.Second

// EventSink writes Events. It is the sink that client-go's record package wants,
// and that package tells errors apart by their type, so they are not wrapped.
type EventSink struct {
	core *rest.RESTClient
}

// EventSink returns a sink that shares the client's connection and rate limit.
func (c *Client) EventSink() EventSink { return EventSink{c.Core} }

// Create records a new Event.
func (s EventSink) Create(event *corev1.Event) (*corev1.Event, error) {
	return sendEvent(s.core.Post().Body(event), event)
}

// Update replaces an Event.
func (s EventSink) Update(event *corev1.Event) (*corev1.Event, error) {
	return sendEvent(s.core.Put().Name(event.Name).Body(event), event)
}

// Patch changes an Event with a strategic merge patch.
func (s EventSink) Patch(event *corev1.Event, patch []byte) (*corev1.Event, error) {
	return sendEvent(s.core.Patch(types.StrategicMergePatchType).Name(event.Name).Body(patch), event)
}

func sendEvent(request *rest.Request, event *corev1.Event) (*corev1.Event, error) {
	ctx, cancel := context.WithTimeout(context.Background(), eventTimeout)
	defer cancel()
	var stored corev1.Event
	if err := request.Namespace(event.Namespace).Resource("events").Do(ctx).Into(&stored); err != nil {
		return nil, err
	}
	return &stored, nil
}
